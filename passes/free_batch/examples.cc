#include "passes/free_batch/examples.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "shape/einsum.h"

namespace onnxgrad {
namespace {

// Whether the operand says how large the result is, rather than what it holds.
bool IsSize(const Node& node, size_t operand) {
  if (node.Is("Resize")) return operand == 3;
  if (node.Is("Slice")) return operand == 2;
  return node.Is("ConstantOfShape") ||
         (operand == 1 && (node.Is("Reshape") || node.Is("Expand") || node.Is("Tile")));
}

}  // namespace

bool KeepsApart(const Node& node, size_t operand, int64_t axis) {
  const NodeView n = View(node);
  const std::string& op = node.op_type;
  const int64_t rank = node.inputs[operand].rank();
  const auto positive = [rank](int64_t given) { return given < 0 ? given + rank : given; };
  if (op == "Einsum") {
    const bool has_ranks = std::ranges::all_of(node.inputs, &Value::has_rank);
    const std::optional<EinsumEquation> equation = has_ranks ? ParseEinsum(n) : std::nullopt;
    return equation && absl::StrContains(equation->output, equation->inputs[operand][axis]);
  }
  if (op.starts_with("Reduce") || IsOneOf(op, {"Abs",
                                               "Acos",
                                               "Acosh",
                                               "Add",
                                               "And",
                                               "ArgMax",
                                               "ArgMin",
                                               "Asin",
                                               "Asinh",
                                               "Atan",
                                               "Atanh",
                                               "BiasGelu",
                                               "Cast",
                                               "CastLike",
                                               "Ceil",
                                               "Celu",
                                               "Clip",
                                               "Concat",
                                               "Cos",
                                               "Cosh",
                                               "DequantizeLinear",
                                               "Div",
                                               "Dropout",
                                               "Elu",
                                               "Equal",
                                               "Erf",
                                               "Exp",
                                               "Expand",
                                               "FastGelu",
                                               "Flatten",
                                               "Floor",
                                               "FusedMatMul",
                                               "Gelu",
                                               "Gemm",
                                               "Greater",
                                               "GreaterOrEqual",
                                               "HardSigmoid",
                                               "HardSwish",
                                               "Identity",
                                               "IsInf",
                                               "IsNaN",
                                               "LeakyRelu",
                                               "Less",
                                               "LessOrEqual",
                                               "Log",
                                               "MatMul",
                                               "MatMulInteger",
                                               "MatMulNBits",
                                               "Max",
                                               "Mean",
                                               "Min",
                                               "Mish",
                                               "Mod",
                                               "Mul",
                                               "Neg",
                                               "Not",
                                               "OneHot",
                                               "Or",
                                               "PRelu",
                                               "Pad",
                                               "Pow",
                                               "QLinearMatMul",
                                               "QuantizeLinear",
                                               "QuickGelu",
                                               "Reciprocal",
                                               "Relu",
                                               "Reshape",
                                               "Round",
                                               "Selu",
                                               "Shrink",
                                               "Sigmoid",
                                               "Sign",
                                               "Sin",
                                               "Sinh",
                                               "Softplus",
                                               "Softsign",
                                               "Split",
                                               "Sqrt",
                                               "Squeeze",
                                               "Sub",
                                               "Sum",
                                               "Swish",
                                               "Tan",
                                               "Tanh",
                                               "ThresholdedRelu",
                                               "Tile",
                                               "Transpose",
                                               "Unsqueeze",
                                               "Where",
                                               "Xor"}))
    return true;
  if (IsOneOf(op, {"Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK"}))
    return axis != positive(n.Int("axis", -1));
  if (IsOneOf(op, {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}))
    return axis < positive(n.Int("axis", -1));
  if (IsOneOf(op, {"Gather", "GatherElements", "GatherBlockQuantized"}))
    return operand == 1 || axis != positive(n.Int("axis"));
  if (IsOneOf(op, {"LSTM", "GRU", "RNN"}))
    return axis == (n.Int("layout") == 0 && operand != 4 ? 1 : 0);
  if (op == "Trilu") return axis < rank - 2;
  if (op == "CumSum") {
    const std::optional<double> along = n.x(1).constant_scalar();
    return along && axis != positive(static_cast<int64_t>(*along));
  }
  if (op == "Slice") {
    const std::optional<Ints> axes = n.x(3).constant_ints();
    const std::optional<Ints> steps = n.x(4) ? n.x(4).constant_ints() : Ints();
    return steps && (std::ranges::all_of(*steps, [](int64_t step) { return step > 0; }) ||
                     (axes && std::ranges::count(*axes, axis, positive) == 0));
  }
  return axis == 0 &&
         (op.ends_with("Pool") || node.domain == "ai.onnx.ml" ||
          IsOneOf(op, {"Attention", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose",
                       "DepthToSpace", "EmbedLayerNormalization", "FusedConv", "GridSample",
                       "GroupNormalization", "InstanceNormalization", "LRN", "MultiHeadAttention",
                       "QLinearConv", "Resize", "RotaryEmbedding", "SkipLayerNormalization",
                       "SkipSimplifiedLayerNormalization", "SpaceToDepth"}));
}

std::optional<Shape> SizesIn(Value value) {
  const std::optional<Contents>& contents = value.def()->contents;
  if (!contents) return std::nullopt;
  Shape sizes;
  for (const Element& element : *contents) sizes.push_back(element.integer);
  return sizes;
}

Dim StrideOf(const Shape& shape, int64_t axis) {
  return Product(std::span(shape).subspan(axis + 1));
}

bool IsMultiple(const Dim& dim, const Dim& divisor) {
  const Dim quotient = FloorDiv(dim, divisor);
  return Same(quotient * divisor, dim);
}

const Examples* ExampleTracker::Find(Value value) const {
  const auto found = examples_.find(value.def());
  return found == examples_.end() ? nullptr : &found->second;
}

const Node* ExampleTracker::Culprit(Value value) const {
  const auto found = culprits_.find(value.def());
  return found == culprits_.end() ? nullptr : found->second;
}

bool ExampleTracker::Grows(const Dim& dim) const {
  return !dim.constant() && IsMultiple(dim, batch_);
}

std::optional<int64_t> ExampleTracker::BatchAxis(Value value) const {
  const Shape shape = value.type().shape.value_or(Shape());
  const auto grows = [this](const Dim& dim) { return Grows(dim); };
  if (std::ranges::count_if(shape, grows) != 1) return std::nullopt;
  return std::ranges::find_if(shape, grows) - shape.begin();
}

std::optional<Examples> ExampleTracker::Follow(const Node& node, Value output) const {
  const std::optional<int64_t> axis = BatchAxis(output);
  if (!axis) return std::nullopt;
  Examples result = {*axis, Dim()};
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Value operand = node.inputs[i];
    if (Counts(operand) && !IsSize(node, i)) return std::nullopt;
    const Examples* given = Find(operand);
    if (given == nullptr) continue;
    if (!KeepsApart(node, i, given->axis)) return std::nullopt;
    if (given->run.is_unknown()) continue;
    Dim run = given->run;
    if (node.Is("Reshape") || node.Is("Flatten")) {
      const Dim elements = run * StrideOf(operand.shape(), given->axis);
      const Dim stride = StrideOf(output.shape(), *axis);
      run = FloorDiv(elements, stride);
      if (!IsMultiple(elements, stride) || !IsMultiple(output.dim(*axis), run * batch_))
        return std::nullopt;
    } else if (!Same(operand.dim(given->axis), output.dim(*axis))) {
      return std::nullopt;
    }
    if (!result.run.is_unknown() && !Same(result.run, run)) return std::nullopt;
    result.run = run;
  }
  return result;
}

void ExampleTracker::Visit(const Node& node) {
  const Node* culprit = nullptr;
  bool has_examples = false;
  bool counts = false;
  for (const Value operand : Dependencies(node)) {
    culprit = culprit != nullptr ? culprit : Culprit(operand);
    has_examples |= Find(operand) != nullptr;
    counts |= Counts(operand);
  }
  if (culprit == nullptr && !has_examples && !counts) return;
  if (!Subgraphs(node).empty() && culprit == nullptr) culprit = &node;
  const bool measures = node.Is("Shape") || node.Is("Size");
  for (const Value output : node.outputs) {
    const std::optional<Examples> examples =
        culprit == nullptr ? Follow(node, output) : std::nullopt;
    if (examples) {
      examples_[output.def()] = *examples;
    } else if (culprit == nullptr && node.op_type == "ZipMap") {
      continue;  // One map for each row.
    } else if (culprit != nullptr || (has_examples && !measures)) {
      culprits_[output.def()] = culprit != nullptr ? culprit : &node;
    } else if (const std::optional<Shape> sizes = SizesIn(output);
               !sizes || std::ranges::any_of(*sizes, [this](const Dim& size) {
                 return size.is_unknown() || absl::StrContains(size.ToString(), batch_.ToString());
               })) {
      counts_.insert(output.def());
    }
  }
}

}  // namespace onnxgrad
