// The faults of ONNX Runtime's last training release. Stock onnxruntime of that age shares its
// kernels, so the forms that cost no time are written for every destination.

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/dim.h"
#include "base/text.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "ir/rewrite.h"
#include "onnx_io/expand.h"
#include "shape/einsum.h"
#include "targets/runtimes/explicit_padding.h"
#include "targets/runtimes/faults.h"

namespace onnxgrad {
namespace {

bool HasRanks(const NodeView& n) {
  return std::ranges::all_of(n.inputs(), [](Value input) { return !input || input.has_rank(); });
}

// Makes a form of a function that needs the inputs' ranks, and returns the one output or nothing.
template <Value (*compute)(const NodeView&)>
std::optional<Values> OneOutput(const NodeView& n) {
  const Value y = HasRanks(n) ? compute(n) : Value();
  return y ? std::optional(Values{WithShape(y, n.y().type().shape)}) : std::nullopt;
}

Value SimplerEinsum(const NodeView& n) {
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

Value ReductionOverNewAxis(const NodeView& n) {
  if (n.Int("noop_with_empty_axes") == 0 || (n.x(1) && !n.x(1).dim(0).Is(0))) return {};
  return Op(n.op_type(), {Unsqueeze(n.x(), {0}), Ints{0}}, {{"keepdims", 0}});
}

Value WrapByGather(const NodeView& n) {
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

std::optional<Values> LayerNormThenWeights(const NodeView& n) {
  if (!HasRanks(n)) return std::nullopt;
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

std::optional<Values> CenteredLayerNorm(const NodeView& n) {
  if (!n.x().has_rank() || n.x().dtype() != DType::kFloat32) return std::nullopt;
  const Value mean = ReduceMean(n.x(), AxisRange(n.x().axis(n.Int("axis", -1)), n.x().rank()));
  Values outputs = n.builder().Op(n.op_type(), {n.x() - mean, n.x(1), n.x(2)}, n.attributes(),
                                  n.outputs().size());
  if (outputs.size() > 1) outputs[1] = outputs[1] + Cast(mean, outputs[1].dtype());
  return outputs;
}

// Whether a size can be zero although no input is empty, as that of `x[1:]` can.
bool MayVanish(const Dim& size) {
  if (!IsResolved(size)) return true;
  const Dim smallest = ParseDim(size.ToString(), [](const std::string&) { return Dim(1); });
  return smallest.constant() ? smallest.constant() <= 0 : !IsPolynomial(size);
}

std::optional<Values> PaddedGemm(const NodeView& n) {
  const int64_t left_axis = n.Int("transA") != 0 ? 0 : 1;
  const int64_t right_axis = n.Int("transB") != 0 ? 1 : 0;
  if (!n.node().generated || !MayVanish(n.x(0).dim(left_axis)) ||
      !MayVanish(n.x(1).dim(right_axis)))
    return std::nullopt;
  const auto padded = [](Value x, int64_t axis) {
    return Op("Pad", {x, Ints{0, 0, 1 - axis, axis}});
  };
  return Values{
      Op("Gemm", {padded(n.x(0), left_axis), padded(n.x(1), right_axis), n.x(2)}, n.attributes())};
}

// Moving a tensor and its zero point by the same amount changes nothing.
std::optional<Values> UnsignedConvInteger(const NodeView& n) {
  Operands inputs = {n.x(0), n.x(1), n.x(2), n.x(3)};
  const auto shifted = [](Value x) { return Cast(Cast(x, DType::kInt32) + 128, DType::kUint8); };
  bool changed = false;
  for (const size_t i : {0, 1}) {
    if (n.x(i).dtype() != DType::kInt8) continue;
    inputs[i] = shifted(n.x(i));
    inputs[i + 2] = shifted(n.x(i + 2) ? n.x(i + 2) : n.builder().Scalar(0, DType::kInt8));
    changed = true;
  }
  return changed ? std::optional(Values{Op("ConvInteger", inputs, n.attributes())}) : std::nullopt;
}

Values WithoutQLinearMatMul(Arena& arena, const Model& model, int opset) {
  if (opset < 21) return model.roots();
  const auto is_dequantized = [](Value x) { return ProducerIf(x, "DequantizeLinear") != nullptr; };
  const auto copy_product = [&](const Node& node, const Node&) -> std::optional<Values> {
    if (!node.Is("MatMul") || !std::ranges::all_of(node.inputs, is_dequantized))
      return std::nullopt;
    const Arena::Origin origin(node);
    return Values{Op("Sum", {MatMul(node.inputs[0], node.inputs[1])})};
  };
  const auto is_fused = [](const Node& node) { return node.Is("QLinearMatMul"); };
  return Rewriter(arena, copy_product).Run(ExpandWhere(arena, model.roots(), is_fused));
}

// HardSigmoid, which Keras writes for its gates, is safe but for RNN.
std::optional<Values> ExpandedIfActivationsAreUnusual(const NodeView& n) {
  const auto is_usual = [&n](const std::string& name) {
    return name == "Sigmoid" || name == "Tanh" || name == "Relu" ||
           (name == "HardSigmoid" && n.op_type() != "RNN");
  };
  if (std::ranges::all_of(n.StringList("activations"), is_usual)) return std::nullopt;
  return TryExpand(n.node());
}

}  // namespace

Runtime OnnxRuntimeTraining() {
  return {
      "onnxruntime-training",
      {
          {.versions = "1.19.2",
           .fault = "Einsum corrupts the heap on an implicit output beside capital letters, and "
                    "cannot both reduce and permute a lone operand",
           .form = "an explicit output; ReduceSum and Transpose",
           .test = "operator_cases.py:Einsum<equation",
           .operators = {"Einsum"},
           .before_lowering = OneOutput<SimplerEinsum>},
          {.versions = "1.19.2",
           .fault = "a reduction over no axis leaves out its square, logarithm or absolute value",
           .form = "a reduction over an added axis",
           .test = "operator_cases.py:noop_with_empty_axes=1",
           .operators = {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare"},
           .before_lowering = OneOutput<ReductionOverNewAxis>},
          {.versions = "1.19.2",
           .fault = "a wrapping Pad reads past its input where a pad is longer than the axis",
           .form = "Gather",
           .test = "operator_cases.py:Pad<mode=\"wrap\">",
           .operators = {"Pad"},
           .before_lowering = OneOutput<WrapByGather>},
          {.versions = "1.19.2",
           .fault = "with `ceil_mode` and `count_include_pad`, AveragePool also counts what "
                    "overhangs the padding",
           .form = "a Pad before the node",
           .test = "operator_cases.py:count_include_pad",
           .operators = {"AveragePool"},
           .before_lowering = SpellOutCountedPadding},
          {.versions = "1.19.2",
           .fault = "LayerNormalization broadcasts neither its scale nor its bias",
           .form = "Mul and Add after the node",
           .test = "operator_cases.py:LayerNormalization",
           .operators = {"LayerNormalization"},
           .before_lowering = LayerNormThenWeights},
          {.versions = "1.19.2",
           .fault = "LayerNormalization's variance is noise, or negative, where the mean is large",
           .form = "an input that is centred first",
           .test = "singular_cases.py:LayerNormalization",
           .destinations = kTrainingApi,
           .operators = {"LayerNormalization"},
           .after_lowering = CenteredLayerNorm},
          {.versions = "1.19.2",
           .fault = "Gemm refuses to sum over no rows, as a weight's gradient does for an expert "
                    "without tokens or for an empty slice",
           .form = "a row of zeros, where the count can be zero",
           .test = "composite_cases.py:NonZero(chosen)",
           .destinations = kTrainingApi,
           .operators = {"Gemm"},
           .after_lowering = PaddedGemm},
          {.versions = "1.19.2",
           .fault = "RNN reads its activations' parameters by direction, and takes 0 for omitted "
                    "ones. Other runtimes differ on the defaults of GRU and LSTM too",
           .form = "the loop that the training model runs",
           .test = "test_expansions_recurrent.py:test_omitted_parameters",
           .operators = {"RNN", "GRU", "LSTM"},
           .before_lowering = ExpandedIfActivationsAreUnusual},
          {.versions = "1.19.2",
           .fault = "ConvInteger has no kernel for signed integers",
           .form = "unsigned ones, with a zero point that is 128 higher",
           .test = "test_expansions_quantized.py:test_on_the_training_runtime",
           .destinations = kTrainingApi,
           .operators = {"ConvInteger"},
           .before_lowering = UnsignedConvInteger},
          {.versions = "1.19.2",
           .fault =
               "QLinearMatMul has no kernel in opset 21, but the optimizer fuses nodes into it",
           .form = "a MatMul of floats, and a Sum of it alone that keeps the nodes apart",
           .test = "test_expansions_quantized.py:test_on_the_training_runtime",
           .destinations = kTrainingApi,
           .last = WithoutQLinearMatMul},
      }};
}

}  // namespace onnxgrad
