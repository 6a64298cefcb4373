#include "artifacts/features/own_tokens.h"

#include <algorithm>
#include <cmath>

#include "autograd/tiling/replay.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "onnx_io/expand.h"
#include "passes/free_batch/examples.h"

namespace onnxgrad {
namespace {

using Number = std::optional<double>;

bool IsStatic(Value x) { return StaticDims(x.type().shape).has_value(); }

// Such an operand acts only through the result's dims, which are checked.
bool IsSizeOperand(const Node& node, size_t operand) {
  return node.Is("ConstantOfShape") || (operand == 2 && node.Is("Slice")) ||
         (operand == 1 && (node.Is("Reshape") || node.Is("Expand") || node.Is("Range"))) ||
         (operand == 6 && node.IsMicrosoft("GroupQueryAttention"));
}

bool OnlyMovesElements(const Node& node) {
  return node.domain.empty() && IsOneOf(node.op_type, {"Expand", "Flatten", "Identity", "Reshape",
                                                       "Squeeze", "Unsqueeze"});
}

// One element of the node's result, from those of its operands that are known.
Number EvaluateElement(const Node& node, Number a, Number b) {
  const std::string& op = node.op_type;
  if ((op == "Mul" || op == "And") && (a == 0 || b == 0)) return 0;
  if (op == "Or" && (a == 1 || b == 1)) return 1;
  if (!a) return std::nullopt;
  if (OnlyMovesElements(node) || (op == "Dropout" && a == 0)) return a;
  if (op == "Cast" || op == "CastLike") {
    if (node.outputs[0].dtype() == DType::kBool) return *a != 0;
    const bool is_exact =
        a == 0 || a == 1 ||
        (IsInteger(node.inputs[0].dtype()) && node.outputs[0].dtype() == DType::kInt64);
    return is_exact ? a : std::nullopt;
  }
  if (op == "Not") return a == 0;
  if (op == "IsNaN") return std::isnan(*a);
  if (!b || node.inputs.size() != 2) return std::nullopt;
  if (op == "Add") return *a + *b;
  if (op == "Sub") return *a - *b;
  if (op == "Mul" || op == "And") return *a * *b;
  if (op == "Max" || op == "Or") return std::max(*a, *b);
  if (op == "Equal") return a == b;
  if (op == "Less") return a < b;
  if (op == "Greater") return a > b;
  return std::nullopt;
}

// The tensor that `padded` extends along its last axis only, by `value`.
Value BeforePadding(Value padded, Number& value) {
  const Node* pad = ProducerIf(padded, "Pad");
  Ints amounts = pad != nullptr ? pad->inputs[1].constant_ints().value_or(Ints()) : Ints();
  if (amounts.empty() || amounts.back() < 0 || View(*pad).x(3) || pad->attributes.contains("mode"))
    return {};
  amounts.back() = 0;
  value = View(*pad).x(2).constant_scalar();
  return amounts == Ints(amounts.size()) ? pad->inputs[0] : Value();
}

}  // namespace

bool IsZeroOfCheck(Value x) {
  const Node* choice = ProducerIf(x, "Where");
  const Node* test = choice != nullptr ? ProducerIf(choice->inputs[0], "Equal") : nullptr;
  return test != nullptr && Identical(test->inputs[0], choice->inputs[1]) && IsStatic(x) &&
         test->inputs[1].constant_scalar() == 0 && choice->inputs[2].constant_scalar() == 0;
}

bool OwnTokens::Padding::Hides() const {
  constexpr double kHidingBias = -5000;
  return is_very_low || (value && *value <= kHidingBias);
}

OwnTokens::OwnTokens(Value mask) : batch_(mask.dim(0)), length_(mask.dim(1)) { AddInput(mask, 0); }

OwnTokens::Axis OwnTokens::KindOf(const Dim& dim) const {
  if (dim.constant()) return Axis::kFixed;
  if (IsMultiple(dim, batch_) && FloorDiv(dim, batch_).constant()) return Axis::kExamples;
  if (Same(dim, batch_ * length_)) return Axis::kRows;
  // The start of a table of positions has a size such as min(length, 512).
  return Same(BroadcastDim(length_, dim), length_) ? Axis::kPositions : Axis::kOther;
}

Ints OwnTokens::AxesOfPositions(Value x) const {
  Ints axes;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Axis kind = KindOf(x.dim(axis));
    if (kind == Axis::kPositions || kind == Axis::kRows) axes.push_back(axis - x.rank());
  }
  return axes;
}

std::optional<int64_t> OwnTokens::AxisOfExamples(Value x) const {
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Axis kind = KindOf(x.dim(axis));
    if (kind == Axis::kExamples || kind == Axis::kRows) return axis;
  }
  return std::nullopt;
}

bool OwnTokens::HasPlainAxes(Value x) const {
  if (!IsTensor(x.type()) || !x.has_rank()) return false;
  const auto count = [&](Axis kind) {
    return std::ranges::count(x.shape(), kind, [this](const Dim& dim) { return KindOf(dim); });
  };
  return count(Axis::kOther) == 0 && count(Axis::kExamples) + count(Axis::kRows) <= 1;
}

std::optional<int> OwnTokens::LeadingAxes(Value x) const {
  if (!HasPlainAxes(x)) return std::nullopt;
  const int count = !Same(x.dim(0), batch_) ? 0 : Same(x.dim(1), length_) ? 2 : 1;
  const bool is_rest_fixed = std::all_of(x.shape().begin() + count, x.shape().end(),
                                         [](const Dim& dim) { return dim.constant().has_value(); });
  return is_rest_fixed ? std::optional(count) : std::nullopt;
}

void OwnTokens::AddInput(Value input, std::optional<double> at_padding) {
  if (LeadingAxes(input)) own_.try_emplace(input.def(), Padding{at_padding});
}

std::optional<OwnTokens::Padding> OwnTokens::Find(Value x) const {
  if (!x) return std::nullopt;
  if (const Number scalar = IsZeroOfCheck(x) ? 0 : x.constant_scalar()) return Padding{scalar};
  if (x.def()->tensor != nullptr || x.constant_ints()) return Padding();
  const auto found = own_.find(x.def());
  return found != own_.end() ? std::optional(found->second) : std::nullopt;
}

bool OwnTokens::IsOwnThroughout(Value x) const {
  const std::optional<Padding> padding = Find(x);
  return padding && AxesOfPositions(x).size() <= (padding->value ? 1 : 0);
}

bool OwnTokens::ReshapeKeepsAxes(Value x, Value y) const {
  const auto same_stride = [&](int64_t from, int64_t to) {
    return Same(StrideOf(x.shape(), x.axis(from)), StrideOf(y.shape(), y.axis(to)));
  };
  const auto before_examples = [this](Value z) {
    const std::optional<int64_t> axis = AxisOfExamples(z);
    return axis ? Product(std::span(z.shape()).first(*axis)) : Dim(0);
  };
  return std::ranges::equal(AxesOfPositions(x), AxesOfPositions(y), same_stride) &&
         Same(before_examples(x), before_examples(y));
}

// Whether each example and position of the operand goes into the same one of `y` alone.
bool OwnTokens::KeepsAxes(const Node& node, size_t operand, Value y) const {
  const NodeView n = View(node);
  const Value x = node.inputs[operand];
  if (IsStatic(x)) return true;
  if (node.Is("Reshape") || node.Is("Flatten")) return ReshapeKeepsAxes(x, y);
  const std::optional<int64_t> from = AxisOfExamples(x);
  const std::optional<int64_t> to = AxisOfExamples(y);
  if (AxesOfPositions(x).size() > AxesOfPositions(y).size() ||
      (from && !(to && Same(x.dim(*from), y.dim(*to)))))
    return false;
  const auto is_negative = [](int64_t amount) { return amount < 0; };
  if (node.Is("Einsum") || (node.Is("MatMul") && !n.x().dim(-1).constant()) ||
      (IsOneOf(node.op_type, {"Gemm", "FusedMatMul"}) && !IsStatic(n.x(1))) ||
      (node.Is("Concat") && !y.dim(n.Int("axis")).constant()) ||
      (node.Is("Pad") &&
       std::ranges::any_of(n.x(1).constant_ints().value_or(Ints{-1}), is_negative)))
    return false;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Axis kind = KindOf(x.dim(axis));
    const bool looks_only_back = node.Is("Trilu") || (node.Is("CumSum") && n.Int("reverse") == 0);
    if (kind != Axis::kFixed && !(kind == Axis::kPositions && looks_only_back) &&
        node.op_type != "StopGradient" && !KeepsApart(node, operand, axis))
      return false;
  }
  return true;
}

std::optional<OwnTokens::Counter> OwnTokens::FindCounter(Value x) const {
  if (x && x.constant_scalar() == 0) return Counter();
  const auto found = counters_.find(x.def());
  return found != counters_.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<OwnTokens::Counter> OwnTokens::FollowCounter(const Node& node) const {
  const NodeView n = View(node);
  const Value y = n.y();
  if (y.dtype() != DType::kInt64 || !HasPlainAxes(y) || AxesOfPositions(y).size() > 1)
    return std::nullopt;
  if (node.Is("Range") && n.x(0).constant_scalar() == 0 && n.x(2).constant_scalar() == 1) {
    if (Same(y.dim(0), batch_)) return Counter{.step = 1};
    if (Same(y.dim(0), length_)) return Counter{.has_position = true};
  }
  const std::optional<Counter> a = FindCounter(n.x(0));
  const std::optional<Counter> b = FindCounter(n.x(1));
  if (!a) return std::nullopt;
  if (OnlyMovesElements(node) || node.Is("Cast") || node.Is("Slice"))
    return (node.Is("Slice") ? FollowSlice(node) && SameShape(n.x().type().shape, y.type().shape)
                             : KeepsAxes(node, 0, y))
               ? a
               : std::nullopt;
  if (node.Is("Add") && b && !(a->has_position && b->has_position))
    return Counter{a->step + b->step, a->has_position || b->has_position};
  const Shape factor = node.Is("Mul") ? SizesIn(n.x(1)).value_or(Shape()) : Shape();
  if (factor.size() == 1 && !a->has_position) return Counter{a->step * factor[0]};
  return std::nullopt;
}

// Transformers reads the mask as `mask[example, position]`, with two tensors of indices.
std::optional<OwnTokens::Padding> OwnTokens::FollowLookup(const Node& node) const {
  const NodeView n = View(node);
  const auto counts = [this](Value x, const Dim& step, bool has_position) {
    const std::optional<Counter> counter = FindCounter(x);
    return counter && Same(counter->step, step) && counter->has_position == has_position;
  };
  const Node* pair = ProducerIf(n.x(1), "Concat");
  const bool reads_own_token =
      node.Is("Gather")
          ? n.Int("axis") == 0 && KindOf(n.x().dim(0)) == Axis::kRows &&
                counts(n.x(1), length_, true)
          : node.Is("GatherND") && n.Int("batch_dims") == 0 && LeadingAxes(n.x()) == 2 &&
                pair != nullptr && pair->inputs.size() == 2 && pair->inputs[0].dim(-1).Is(1) &&
                n.x(1).dim(-1).Is(2) && counts(pair->inputs[0], 1, false) &&
                counts(pair->inputs[1], 0, true);
  return reads_own_token && AxesOfPositions(n.y()).size() == 1 ? Find(n.x()) : std::nullopt;
}

std::optional<OwnTokens::Padding> OwnTokens::FollowSlice(const Node& node) const {
  const NodeView n = View(node);
  const Ints starts = n.x(1).constant_ints().value_or(Ints());
  const int64_t count = std::ssize(starts);
  const Ints axes = n.x(3) ? n.x(3).constant_ints().value_or(Ints()) : AxisRange(0, count);
  const Ints steps = n.x(4) ? n.x(4).constant_ints().value_or(Ints()) : Ints(count, 1);
  if (count == 0 || axes.size() != count || steps.size() != count || !n.x().has_rank())
    return std::nullopt;

  // A causal loss moves the labels to the left, and fills the end with what the padding holds.
  Number filling;
  if (const std::optional<Padding> labels = Find(BeforePadding(n.x(), filling));
      labels && filling && labels->value == filling && count == 1 && starts[0] >= 0 &&
      steps[0] == 1 && LeadingAxes(n.y()) == 2 && n.y().rank() == 2 && n.y().axis(axes[0]) == 1)
    return labels;

  std::optional<Padding> padding = Find(n.x());
  for (int64_t i = 0; padding && i < count; ++i) {
    const Axis from = KindOf(n.x().dim(axes[i]));
    const Dim size = n.y().dim(axes[i]);
    if (from == Axis::kFixed && size.constant()) continue;
    const bool takes_start =
        steps[i] == 1 && (from == Axis::kFixed ? starts[i] >= 0 : starts[i] == 0);
    const bool takes_first_token = from == Axis::kPositions && size.Is(1);
    const bool keeps_axis =
        Same(size, n.x().dim(axes[i])) ||
        (KindOf(size) == Axis::kPositions && (from == Axis::kFixed || from == Axis::kPositions));
    if (!takes_start || !(takes_first_token || keeps_axis)) return std::nullopt;
    if (takes_first_token) padding = Padding();
  }
  return padding;
}

// The nodes in which positions meet, but where the padding has no say. All operands are own.
std::optional<OwnTokens::Padding> OwnTokens::FollowAcrossPositions(const Node& node) const {
  const NodeView n = View(node);
  if (node.IsMicrosoft("GroupQueryAttention")) {
    // It must be causal, and have no cache, positions or bias.
    const bool is_plain = !n.x(3) && !n.x(9) && !n.x(10) && n.Int("causal", 1) != 0;
    const Shape total = n.x(6) ? SizesIn(n.x(6)).value_or(Shape()) : Shape();
    const bool is_prompt = total.size() == 1 && Same(total[0], length_) && LeadingAxes(n.x()) == 2;
    return is_plain && is_prompt ? std::optional(Padding()) : std::nullopt;
  }
  const std::optional<Padding> padding = Find(n.x());
  const Ints positions = padding ? AxesOfPositions(n.x()) : Ints();
  if (positions.empty() || KindOf(n.x().dim(positions.back())) != Axis::kPositions)
    return std::nullopt;
  const auto is_last_positions = [&](int64_t axis) {
    return n.x().axis(axis) == n.x().axis(positions.back());
  };
  if (node.Is("Softmax") && padding->Hides() && is_last_positions(n.Int("axis", -1)))
    return Padding{0};
  const Ints summed =
      node.Is("ReduceSum") && n.x(1) ? n.x(1).constant_ints().value_or(Ints()) : Ints();
  const bool sums_real_ones =
      padding->value == 0 &&
      (node.Is("MatMul") ? is_last_positions(-1) && AxesOfPositions(n.x(1)) == Ints{-2}
                         : summed.size() == 1 && is_last_positions(summed[0]));
  const bool takes_first_token =
      node.Is("Gather") && is_last_positions(n.Int("axis")) && n.x(1).constant_scalar() == 0;
  return sums_real_ones || takes_first_token ? std::optional(Padding()) : std::nullopt;
}

OwnTokens::Padding OwnTokens::PaddingOfResult(const Node& node, Value y) const {
  const bool broadcasts = IsElementwise(node) || node.Is("Expand");
  const Ints positions = AxesOfPositions(y);
  const auto operand = [&](size_t index) {
    const Value x = View(node).x(index);
    const std::optional<Padding> padding = Find(x);
    const Ints own = padding ? AxesOfPositions(x) : Ints();
    const bool is_aligned = own.empty() || (broadcasts ? own.back() == positions.back()
                                                       : own.size() == positions.size());
    return is_aligned ? padding.value_or(Padding()) : Padding();
  };
  const Padding a = operand(0);
  const Padding b = operand(1);
  if (!node.domain.empty() || !Identical(y, node.outputs[0])) return {};
  if (node.Is("Where")) {
    if (a.value) return operand(a.value != 0 ? 1 : 2);
    return {.is_very_low = b.Hides() && operand(2).Hides()};
  }
  if (node.Is("Transpose")) return positions.size() <= 1 ? a : Padding();
  const Number value = EvaluateElement(node, a.value, b.value);
  const bool keeps_low = OnlyMovesElements(node) || (node.Is("Cast") && IsFloat(y.dtype()));
  return {value, !value && (node.Is("Add") ? a.Hides() || b.Hides() : keeps_low && a.Hides())};
}

std::optional<OwnTokens::Padding> OwnTokens::Follow(const Node& node, Value y) const {
  if (!HasPlainAxes(y) || !Subgraphs(node).empty()) return std::nullopt;
  if (node.Is("Slice")) return FollowSlice(node);
  if (const std::optional<Padding> found = FollowLookup(node)) return found;
  bool keeps_axes = !node.Is("Range") || !AxisOfExamples(y);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (!node.inputs[i] || IsSizeOperand(node, i) || (i == 1 && node.Is("CastLike"))) continue;
    if (!IsOwn(node.inputs[i])) return std::nullopt;
    keeps_axes = keeps_axes && KeepsAxes(node, i, y);
  }
  if (keeps_axes) return PaddingOfResult(node, y);
  return Identical(y, node.outputs[0]) ? FollowAcrossPositions(node) : std::nullopt;
}

void OwnTokens::Visit(const Node& node) {
  if (const std::optional<Counter> counter = FollowCounter(node))
    counters_[node.outputs[0].def()] = *counter;
  for (const Value y : node.outputs) {
    if (const std::optional<Padding> padding = Follow(node, y)) own_[y.def()] = *padding;
  }
  if (IsOwn(node.outputs[0]) || !IsOwn(View(node).x()) || !CanExpand(node)) return;
  // A fused layer is judged by what it expands to.
  const size_t first_id = node.outputs[0].arena()->node_count();
  Values results = TryExpand(node).value_or(Values());
  Values present = results;
  std::erase_if(present, [](Value y) { return !y; });
  for (const Node* inner : TopologicalOrder(present, nullptr, first_id)) Visit(*inner);
  for (size_t i = 0; i < std::min(results.size(), node.outputs.size()); ++i) {
    const std::optional<Padding> padding = Find(results[i]);
    if (padding && HasPlainAxes(node.outputs[i])) own_[node.outputs[i].def()] = *padding;
  }
}

}  // namespace onnxgrad
