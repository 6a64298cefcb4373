#include "passes/runtime_faults.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "ir/dim.h"
#include "ir/rewrite.h"
#include "ir/text.h"
#include "passes/fold_transposes.h"
#include "shape/einsum.h"

namespace onnxgrad {
namespace {

// onnxruntime 1.19.2 corrupts its heap on an implicit output beside capital letters, and fails to
// both reduce and permute a lone operand.
Value OfEinsum(const NodeView& n) {
  const std::optional<EinsumEquation> equation = ParseEinsum(n);
  if (!equation) return {};
  const std::string& letters = equation->inputs[0];
  const auto is_repeated = [&](char letter) { return std::ranges::count(letters, letter) > 1; };
  if (n.inputs().size() == 1 && std::ranges::none_of(letters, is_repeated)) {
    Ints summed = AxisRange(0, std::ssize(letters));
    std::erase_if(summed,
                  [&](int64_t axis) { return absl::StrContains(equation->output, letters[axis]); });
    std::string kept = letters;
    std::erase_if(kept, [&](char letter) { return !absl::StrContains(equation->output, letter); });
    Ints order;
    for (const char letter : equation->output)
      order.push_back(static_cast<int64_t>(kept.find(letter)));
    return Transpose(ReduceSum(n.x(), summed, /*keep_dims=*/false), order);
  }
  if (absl::StrContains(n.String("equation"), '>')) return {};
  return Op("Einsum", {n.inputs().begin(), n.inputs().end()},
            {{"equation", Text(absl::StrJoin(equation->inputs, ","), "->", equation->output)}});
}

// Over no axis, onnxruntime 1.19.2 also leaves out the square, the logarithm or the absolute value.
Value OfReduction(const NodeView& n) {
  if (n.Int("noop_with_empty_axes") == 0 || (n.x(1) && !n.x(1).dim(0).Is(0))) return {};
  return Op(n.op_type(), {Unsqueeze(n.x(), {0}), Ints{0}}, {{"keepdims", 0}});
}

// onnxruntime 1.19.2 reads past the input where a pad is longer than the axis.
Value OfPad(const NodeView& n) {
  if (n.String("mode") != "wrap") return {};
  const std::optional<Ints> axes = n.x(3) ? n.x(3).constant_ints() : AxisRange(0, n.x().rank());
  if (!axes) return {};
  const auto count = std::ssize(*axes);
  Value y = n.x();
  for (int64_t i = 0; i < count; ++i) {
    const Value before = Slice(n.x(1), 0, i, i + 1);
    const Value after = Slice(n.x(1), 0, count + i, count + i + 1);
    if (before.constant_scalar() == 0 && after.constant_scalar() == 0) continue;
    // Negative pads crop first, and what is left wraps around.
    const Value size = SizeOf(n.x(), (*axes)[i]);
    const Value left = size + Min(before, 0) + Min(after, 0);
    const Value places = Iota(size + before + after) - Max(before, 0);
    y = Gather(y, Op("Mod", {places, Max(left, 1)}) - Min(before, 0), (*axes)[i]);
  }
  return y;
}

// onnxruntime takes the output for as long as the input, and reuses buffers accordingly.
Value OfDft(const NodeView& n) {
  const bool is_halved_inverse = n.Int("inverse") != 0 && n.Int("onesided") != 0;
  if (!n.x(1) || n.x(1).constant_ints() || is_halved_inverse) return {};
  const Builder builder = n.builder();
  const Value axis = JoinSizes(builder, {n.x(2) ? n.x(2) : builder.Index(-2)});
  return Op("DFT", {FitAxis(n.x(), axis, JoinSizes(builder, {n.x(1)})), Value(), n.x(2)},
            n.attributes());
}

// onnxruntime 1.19.2 broadcasts neither the scale nor the bias.
std::optional<Values> OfLayerNorm(const NodeView& n) {
  const int64_t axis = n.x().axis(n.Int("axis", -1));
  const Shape normalized(n.x().shape().begin() + axis, n.x().shape().end());
  const auto fits = [&](Value weight) {
    return !weight ||
           (weight.rank() == std::ssize(normalized) && !ShapesDiffer(weight.shape(), normalized));
  };
  if (fits(n.x(1)) && fits(n.x(2))) return std::nullopt;
  const Value ones = Full(n.builder(), {ShapeOf(n.x(), axis, n.x().rank())}, 1, n.x().dtype());
  Values outputs = n.builder().Op(n.op_type(), {n.x(), ones}, n.attributes(), n.outputs().size());
  outputs[0] = n.x(2) ? outputs[0] * n.x(1) + n.x(2) : outputs[0] * n.x(1);
  return outputs;
}

// The kernel takes the variance as E[x^2] - E[x]^2, which for a large mean is noise, or negative.
std::optional<Values> CenteredLayerNorm(const NodeView& n) {
  if (!n.x().has_rank() || n.x().dtype() != DType::kFloat32) return std::nullopt;
  const Value mean = ReduceMean(n.x(), AxisRange(n.x().axis(n.Int("axis", -1)), n.x().rank()));
  Values outputs = n.builder().Op(n.op_type(), {n.x() - mean, n.x(1), n.x(2)}, n.attributes(),
                                  n.outputs().size());
  if (outputs.size() > 1) outputs[1] = outputs[1] + Cast(mean, outputs[1].dtype());
  return outputs;
}

// The kernel refuses to sum over no rows, as a weight's gradient does for an expert without tokens.
std::optional<Values> PaddedGemm(const NodeView& n) {
  if (n.Int("transA") == 0 || n.Int("transB") != 0 || IsResolved(n.x().dim(0))) return std::nullopt;
  const auto padded = [](Value x) { return Op("Pad", {x, Ints{0, 0, 1, 0}}); };
  return Values{Op("Gemm", {padded(n.x(0)), padded(n.x(1)), n.x(2)}, n.attributes())};
}

}  // namespace

std::optional<Values> AvoidTrainingRuntimeFault(const Node& node) {
  if (!node.Is("LayerNormalization") && !(node.Is("Gemm") && node.generated)) return std::nullopt;
  const NodeView n = View(node);
  const Arena::Origin origin(*n.builder().arena(), node.name, [&node] { return Describe(node); });
  return node.Is("Gemm") ? PaddedGemm(n) : CenteredLayerNorm(n);
}

std::optional<Values> AvoidKernelFault(const Node& node) {
  using Respelling = Value (*)(const NodeView&);
  static const auto& respellings =
      *new absl::flat_hash_map<std::string, Respelling>{{"Einsum", OfEinsum},
                                                        {"Pad", OfPad},
                                                        {"DFT", OfDft},
                                                        {"ReduceL1", OfReduction},
                                                        {"ReduceL2", OfReduction},
                                                        {"ReduceLogSum", OfReduction},
                                                        {"ReduceSumSquare", OfReduction}};
  const auto found = respellings.find(node.op_type);
  const auto lacks_rank = [](Value input) { return input && !input.has_rank(); };
  if (!node.domain.empty() || (found == respellings.end() && !node.Is("LayerNormalization")) ||
      std::ranges::any_of(node.inputs, lacks_rank)) {
    return std::nullopt;
  }
  const NodeView n = View(node);
  const Arena::Origin origin(*n.builder().arena(), node.name, [&node] { return Describe(node); });
  if (found == respellings.end()) return OfLayerNorm(n);
  const Value y = found->second(n);
  return y ? std::optional(Values{WithShape(y, n.y().type().shape)}) : std::nullopt;
}

Values MoveSquareWeightsLeft(Arena& arena, const Values& roots, const Values& inputs) {
  absl::flat_hash_set<const ValueDef*> variables;
  for (const Value input : inputs) variables.insert(input.def());
  absl::flat_hash_map<const ValueDef*, bool> first_reads;  // Whether they transpose the weight.
  const auto hook = [&](const Node& node, const Node&) -> std::optional<Values> {
    if (!node.Is("MatMul") && !node.Is("Gemm")) return std::nullopt;
    const NodeView n = View(node);
    const Value weight = n.x(1);
    if (weight.def()->tensor == nullptr || variables.contains(weight.def()) || weight.rank() != 2 ||
        !Same(weight.dim(0), weight.dim(1))) {
      return std::nullopt;
    }
    const bool transposes = n.Int("transB") != 0;
    const bool is_as_first =
        first_reads.try_emplace(weight.def(), transposes).first->second == transposes;
    if (is_as_first || !node.Is("Gemm") || n.x(2)) return std::nullopt;
    const Arena::Origin origin(arena, node.name, [&node] { return Describe(node); });
    return Values{Transpose(TransposedGemm(n), {1, 0})};
  };
  return Rewriter(arena, hook).Run(roots);
}

}  // namespace onnxgrad
