#include "packing/tokens.h"

#include <algorithm>

#include "autograd/tiling/replay.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "passes/free_batch/examples.h"

namespace onnxgrad {
namespace {

Dim ProductOfAxes(Value x, int64_t first, int64_t end) {
  return Product(std::span(x.shape()).subspan(first, end - first));
}

std::optional<int64_t> Multiple(const Dim& size, const Dim& of) {
  const std::optional<int64_t> count = FloorDiv(size, of).constant();
  return count > 0 && Same(*count * of, size) ? count : std::nullopt;
}

bool IsReshape(const Node& node) { return node.Is("Reshape") || node.Is("Flatten"); }

// Whether a Slice or a Pad leaves that axis alone. One that keeps its size may still shift it.
bool LeavesAlone(const NodeView& n, int64_t axis) {
  const bool is_slice = n.op_type() == "Slice";
  const std::optional<Ints> amounts = n.x(1).constant_ints();
  if (!amounts) return false;
  const int64_t count = std::ssize(*amounts) / (is_slice ? 1 : 2);
  const std::optional<Ints> axes = n.x(3) ? n.x(3).constant_ints() : AxisRange(0, count);
  if (!axes || std::ssize(*axes) != count) return false;
  for (int64_t i = 0; i < count; ++i) {
    if (n.x().axis((*axes)[i]) != axis) continue;
    if (is_slice || (*amounts)[i] != 0 || (*amounts)[i + count] != 0) return false;
  }
  return true;
}

}  // namespace

bool Varies(Value x, int64_t axis) { return axis >= 0 && !x.dim(axis).constant(); }

Value PlacesWithin(Value x, int64_t axis, Value places, const Dim& length) {
  if (Same(x.dim(axis), length)) return places;
  return WithShape(places * Indicator(SizeOf(x, axis) > 1, DType::kInt64), places.type().shape);
}

TokenGrid::TokenGrid(Value input)
    : batch_(input.dim(0)),
      length_(input.dim(1)),
      example_count_(SizeOf(input, 0)),
      place_count_(SizeOf(input, 1)) {}

Value TokenGrid::Examples() const { return Unsqueeze(Iota(example_count_), {1}); }
Value TokenGrid::Places() const { return Iota(place_count_); }

Value TokenGrid::Spread(Value x) const { return Expand(x, {example_count_, place_count_}); }
Value TokenGrid::Fold(Value x) const { return Reshape(x, {example_count_, place_count_}); }

std::optional<int64_t> TokenGrid::PerExample(const Dim& size) const {
  return Multiple(size, batch_);
}

std::optional<TokenAxes> TokenGrid::AxesOf(Value x) const {
  if (!x || !IsTensor(x.type()) || !x.has_rank()) return std::nullopt;
  Ints open;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (Varies(x, axis)) open.push_back(axis);
  }
  std::optional<int64_t> run;
  if (open.size() == 1) run = Multiple(x.dim(open[0]), batch_ * length_);
  if (open.size() == 2 && PerExample(x.dim(open[0]))) run = Multiple(x.dim(open[1]), length_);
  return run ? std::optional(TokenAxes{open.front(), open.back(), *run}) : std::nullopt;
}

Value TokenGrid::SizesOf(Value x) const {
  if (!x.has_rank()) return {};
  const auto times = [](Value size, int64_t factor) { return factor == 1 ? size : size * factor; };
  Operands sizes;
  for (const Dim& dim : x.shape()) {
    if (const std::optional<int64_t>& constant = dim.constant()) {
      sizes.emplace_back(*constant);
    } else if (const std::optional<int64_t> heads = PerExample(dim)) {
      sizes.push_back(times(example_count_, *heads));
    } else if (const std::optional<int64_t> run = Multiple(dim, length_)) {
      sizes.push_back(times(place_count_, *run));
    } else if (const std::optional<int64_t> rows = Multiple(dim, batch_ * length_)) {
      sizes.push_back(times(example_count_ * place_count_, *rows));
    } else {
      return {};
    }
  }
  return JoinSizes(x.builder(), sizes);
}

std::optional<TokenGrid::OperandAxes> TokenGrid::AxesOfBroadcastOperands(const Node& node,
                                                                         TokenAxes axes) const {
  const Value y = node.outputs[0];
  OperandAxes found(node.inputs.size());
  for (size_t i = 0; i < (node.Is("Expand") ? 1 : node.inputs.size()); ++i) {
    const Value x = node.inputs[i];
    if (!x) continue;
    if (!x.has_rank() || x.rank() > y.rank()) return std::nullopt;
    const TokenAxes own = {axes.batch + x.rank() - y.rank(), axes.token + x.rank() - y.rank(),
                           axes.run};
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      const bool fits = axis == own.batch   ? Same(x.dim(axis), y.dim(axes.batch))
                        : axis == own.token ? Varies(x, axis)
                                            : !Varies(x, axis);
      if (!fits && !x.dim(axis).Is(1)) return std::nullopt;
    }
    if (Varies(x, own.batch) || Varies(x, own.token)) found[i] = own;
  }
  return found;
}

bool TokenGrid::KeepsTokens(const Node& node, size_t operand, TokenAxes from, TokenAxes to) const {
  const NodeView n = View(node);
  const Value x = node.inputs[operand];
  if (IsReshape(node)) {
    return Same(ProductOfAxes(x, 0, from.batch), ProductOfAxes(n.y(), 0, to.batch)) &&
           Same(from.run * StrideOf(x.shape(), from.token),
                to.run * StrideOf(n.y().shape(), to.token));
  }
  if (!Same(x.dim(from.batch), n.y().dim(to.batch)) || from.run != to.run) return false;
  if (node.domain == kInternalDomain) {
    const bool is_across = node.op_type == "LogLikelihood" && n.Int("axis") != from.batch &&
                           n.Int("axis") != from.token;
    return is_across || node.op_type == "StopGradient";
  }
  // Without its axes, a Squeeze would also take the one example that is left.
  if (node.Is("Einsum") || (node.Is("Squeeze") && !n.x(1))) return false;
  return std::ranges::all_of(Ints{from.batch, from.token}, [&](int64_t axis) {
    return KeepsApart(node, operand, axis) &&
           (!(node.Is("Slice") || node.Is("Pad")) || LeavesAlone(n, axis));
  });
}

std::optional<TokenGrid::OperandAxes> TokenGrid::AxesOfOperands(const Node& node) const {
  const std::optional<TokenAxes> axes = AxesOf(node.outputs[0]);
  const auto has_tokens = [this](Value y) { return y.def()->omitted || AxesOf(y); };
  if (!axes || IsRandom(node) || !Subgraphs(node).empty() ||
      !std::ranges::all_of(node.outputs, has_tokens))
    return std::nullopt;
  if (IsElementwise(node) || node.Is("Expand")) return AxesOfBroadcastOperands(node, *axes);

  OperandAxes found(node.inputs.size());
  for (size_t i = 0; i < (IsReshape(node) ? 1 : node.inputs.size()); ++i) {
    const Value x = node.inputs[i];
    found[i] = AxesOf(x);
    if (x && !(found[i] ? KeepsTokens(node, i, *found[i], *axes)
                        : StaticDims(x.type().shape).has_value()))
      return std::nullopt;
  }
  if (std::ranges::none_of(found, [](const auto& own) { return own.has_value(); }))
    return std::nullopt;
  return found;
}

Value TokenGrid::Select(Value x, TokenAxes axes, const ChosenTokens& chosen) const {
  const auto [batch, token, run] = axes;
  if (token < 0) return x;
  if (batch == token) return Gather(x, chosen.examples * place_count_ + chosen.places, token);
  const Value places = Varies(x, token) ? PlacesWithin(x, token, chosen.places, length_) : Value();
  if (!Varies(x, batch)) return places ? Gather(x, places, token) : x;

  // The axes from the examples to the places become one, which moves no data.
  Ints heads_dims = {PerExample(x.dim(batch)).value_or(1)};
  for (int64_t axis = batch + 1; axis < token; ++axis)
    heads_dims.push_back(x.dim(axis).constant().value_or(1));
  heads_dims.push_back(1);
  const int64_t heads = ElementCount(heads_dims).value_or(1);
  const Ints head_numbers = AxisRange(0, heads);
  Value rows =
      chosen.examples * heads +
      x.builder().Constant({head_numbers.begin(), head_numbers.end()}, heads_dims, DType::kInt64);
  Value row_count = example_count_ * heads;
  if (places) {
    const Value length = Same(x.dim(token), length_) ? place_count_ : SizeOf(x, token);
    rows = rows * length + places;
    row_count = row_count * length;
  }
  // With all sizes spelled out, a tensor that only shares the names of the grid's dims fails here.
  const Value sizes =
      JoinSizes(x.builder(), {ShapeOf(x, 0, batch), row_count, ShapeOf(x, token + 1, x.rank())});
  return Gather(Op("Reshape", {x, sizes}, {{"allowzero", 1}}), rows, batch);
}

Value TokenGrid::Unpack(Value packed, Value index, Value padded) const {
  const auto [batch, token, run] = AxesOf(padded).value_or(TokenAxes());
  Value spread = Gather(packed, index, token);
  if (!Same(ProductOfAxes(packed, batch, token), 1)) spread = MoveAxis(spread, token, batch);
  return WithShape(Reshape(spread, {SizesOf(padded)}), padded.type().shape);
}

Value TokenGrid::ByToken(Value x, TokenAxes axes) const {
  const auto [batch, token, run] = axes;
  if (token < 0) return Reshape(x, {1, 1, 1, -1});
  // Whatever lies before the examples counts among the heads.
  if (batch > 0) x = MoveAxis(x, batch, 0);
  if (batch == token) {
    const Dim width = ProductOfAxes(x, 1, x.rank());
    return Reshape(x, {example_count_, 1, place_count_, width.constant().value_or(-1)});
  }
  const bool has_examples = batch >= 0 && Varies(x, 0);
  const Dim heads = (has_examples ? PerExample(x.dim(0)).value_or(1) : Dim(1)) *
                    ProductOfAxes(x, has_examples ? 1 : 0, token);
  const std::optional<int64_t> width = StrideOf(x.shape(), token).constant();
  return Reshape(
      x, {has_examples ? Operand(example_count_) : Operand(1), heads.constant().value_or(-1),
          SizeOf(x, token), width ? Operand(*width) : Operand(SizeOf(x, -1))});
}

}  // namespace onnxgrad
