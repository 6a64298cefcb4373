#include "parameters/weight_products.h"

#include "base/dim.h"
#include "base/text.h"
#include "passes/stop_gradient.h"

namespace onnxgrad {
namespace {

bool IsMatrix(Value value) { return value && value.has_rank() && value.rank() == 2; }

// The product of `x` and `operand`, if that is a weight matrix.
std::optional<WeightProduct> ProductWith(Value x, Value operand, bool transposed = false,
                                         bool is_left = false) {
  WeightProduct product{.operand = TraceWeight(operand), .x = x, .weight_is_left = is_left};
  if (!x || !IsMatrix(product.operand.weight)) return std::nullopt;
  product.rows_are_outputs = (product.operand.transposed != transposed) != is_left;
  const Ints& dims = product.operand.weight.def()->tensor->dims;
  product.input_size = dims[product.rows_are_outputs ? 1 : 0];
  product.output_size = dims[product.rows_are_outputs ? 0 : 1];
  return product;
}

std::optional<WeightProduct> FloatProduct(const NodeView& n) {
  const bool first_is_transposed = n.Int("transA") != 0;
  const bool second_is_transposed = n.Int("transB") != 0;
  std::optional<WeightProduct> product = ProductWith(n.x(0), n.x(1), second_is_transposed);
  if (!product) product = ProductWith(n.x(1), n.x(0), first_is_transposed, /*is_left=*/true);
  if (!product || !IsFloat(product->x.dtype())) return std::nullopt;
  product->x_is_transposed = product->weight_is_left ? second_is_transposed : first_is_transposed;
  product->alpha = n.Float("alpha", 1);
  return product;
}

std::optional<WeightProduct> Quantized(std::optional<WeightProduct> product) {
  if (product) product->operand.quantized = true;
  return product;
}

// A product of integers whose first operand was quantized just for it.
std::optional<WeightProduct> DynamicallyQuantizedProduct(const Node& node) {
  const Node* quantization = ProducerIf(View(node).x(0), "DynamicQuantizeLinear");
  if (quantization == nullptr) return std::nullopt;
  return Quantized(ProductWith(quantization->inputs[0], View(node).x(1)));
}

// onnxruntime's dynamic quantization writes Cast(MatMulInteger(...)) * (x's scale * the weight's).
std::optional<WeightProduct> RescaledIntegerProduct(const Node& node) {
  const Node* cast = ProducerIf(node.inputs[0], "Cast");
  const Node* integers = cast == nullptr ? nullptr : ProducerIf(cast->inputs[0], "MatMulInteger");
  const Node* scales = ProducerIf(node.inputs[1], "Mul");
  if (integers == nullptr || scales == nullptr) return std::nullopt;
  const Node* quantization = Producer(integers->inputs[0]);
  if (Producer(scales->inputs[0]) != quantization && Producer(scales->inputs[1]) != quantization)
    return std::nullopt;
  return DynamicallyQuantizedProduct(*integers);
}

std::optional<WeightProduct> PackedProduct(const NodeView& n) {
  WeightProduct product{.operand = TraceWeight(n.x(1)),
                        .x = n.x(),
                        .input_size = n.Int("K"),
                        .output_size = n.Int("N"),
                        .rows_are_outputs = true};
  if (!product.x || !product.operand.weight) return std::nullopt;
  return Quantized(product);
}

// On one pixel, a convolution is a linear layer.
bool HasOnePixel(Value x) {
  return x.has_rank() && x.rank() > 2 && Product(std::span(x.shape()).subspan(2)).Is(1);
}

std::optional<WeightProduct> Convolution(const NodeView& n, Value kernel) {
  const WeightView view = TraceWeight(kernel);
  if (!view.weight || view.weight.rank() < 3 || n.Int("group", 1) != 1) return std::nullopt;
  const Ints& dims = view.weight.def()->tensor->dims;
  return WeightProduct{.operand = view,
                       .x = n.x(),
                       .input_size = dims[1],
                       .output_size = dims[0],
                       .rows_are_outputs = true,
                       .kind = LayerKind::kConvolution};
}

std::optional<WeightProduct> Lookup(const NodeView& n) {
  if (n.Int("axis") != 0) return std::nullopt;
  std::optional<WeightProduct> lookup = ProductWith(n.x(1), n.x(0));
  if (lookup) lookup->kind = LayerKind::kEmbedding;
  return lookup;
}

// A table that is tied to a MatMulNBits is a Reshape of its blocks.
std::optional<WeightProduct> PackedLookup(const NodeView& n) {
  const Node* reshape = ProducerIf(n.x(0), "Reshape");
  const WeightView view = TraceWeight(reshape == nullptr ? n.x(0) : reshape->inputs[0]);
  if (!view.weight || !IsMatrix(n.x(0)) || !n.x(1) || n.Int("gather_axis") != 0)
    return std::nullopt;
  return WeightProduct{.operand = view,
                       .x = n.x(1),
                       .input_size = n.x(0).dim(0).constant().value_or(0),
                       .output_size = n.y().dim(-1).constant().value_or(0),
                       .kind = LayerKind::kEmbedding};
}

// The operators of onnxruntime's format QOperator, whose `x` holds integers.
std::optional<WeightProduct> StaticallyQuantizedLayer(const Node& node) {
  const NodeView n = View(node);
  std::optional<WeightProduct> layer;
  if (node.Is("QLinearMatMul") || node.IsMicrosoft("QGemm"))
    layer = ProductWith(n.x(0), n.x(3), n.Int("transB") != 0);
  if (node.op_type == "QLinearConv" && HasOnePixel(n.x())) layer = Convolution(n, n.x(3));
  if (!layer) return std::nullopt;
  layer->x_is_transposed = n.Int("transA") != 0;
  layer->x_scale = n.x(1);
  layer->x_zero_point = n.x(2);
  return layer;
}

// Cast(ConvInteger(...)) * scales, as onnxruntime's dynamic quantization writes it, on one pixel.
std::optional<WeightProduct> DynamicallyQuantizedConvolution(const Node& node) {
  const Node* cast = node.Is("Mul") ? ProducerIf(node.inputs[0], "Cast") : nullptr;
  const Node* layer = cast == nullptr ? nullptr : ProducerIf(cast->inputs[0], "ConvInteger");
  if (layer == nullptr || !HasOnePixel(layer->inputs[0])) return std::nullopt;
  const Node* quantization = ProducerIf(layer->inputs[0], "DynamicQuantizeLinear");
  std::optional<WeightProduct> product = Convolution(View(*layer), layer->inputs[1]);
  if (quantization == nullptr || !product) return std::nullopt;
  product->x = quantization->inputs[0];
  return product;
}

// What the node passes on from a head to the model's output; empty if it does more than that.
Value PassedOn(const Node& node) {
  const NodeView n = View(node);
  const auto is_fixed = [](Value x) {
    // The quantizer reshapes a convolution's bias in the graph.
    if (const Node* reshape = ProducerIf(x, "Reshape"); reshape != nullptr && !x.def()->contents)
      x = reshape->inputs[0];
    return TraceWeight(x).weight || x.def()->contents;
  };
  if (IsOneOf(node.op_type, {"Add", "Mul", "Div"})) {
    if (is_fixed(n.x(0)) == is_fixed(n.x(1))) return {};
    const Value operand = n.x(is_fixed(n.x(0)) ? 1 : 0);
    // Some language models cap their scores as `cap * tanh(scores / cap)`.
    const Node* cap = node.Is("Mul") ? ProducerIf(operand, "Tanh") : nullptr;
    return cap == nullptr ? operand : cap->inputs[0];
  }
  if (node.IsMicrosoft("QLinearAdd") || node.IsMicrosoft("QLinearMul")) {
    if (is_fixed(n.x(0)) == is_fixed(n.x(3))) return {};
    return n.x(is_fixed(n.x(0)) ? 3 : 0);
  }
  if (node.Is("Sub")) {  // A softmax that is spelled out takes the largest score off first.
    const Node* largest = Producer(n.x(1));
    while (largest != nullptr &&
           IsOneOf(largest->op_type, {"Expand", "Max", "Reshape", "Unsqueeze"})) {
      const auto computed = std::ranges::find_if(
          largest->inputs, [](Value x) { return Producer(x) != nullptr && !x.def()->contents; });
      largest = computed == largest->inputs.end() ? nullptr : Producer(*computed);
    }
    return largest != nullptr && largest->Is("ReduceMax") ? n.x(0) : Value();
  }
  // Heads of attention, on their way to a cache, have four axes.
  const bool passes =
      (node.Is("Transpose") && n.y().has_rank() && n.y().rank() < 4) ||
      IsOneOf(node.op_type,
              {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split",
               "Gather", "Softmax", "LogSoftmax", "Sigmoid", "QuantizeLinear", "DequantizeLinear",
               "QLinearSoftmax", "QLinearSigmoid"});
  return passes ? n.x() : Value();
}

}  // namespace

WeightView TraceWeight(Value value) {
  constexpr size_t kMostSteps = 16;
  WeightView view;
  while (const Node* node = Producer(value)) {
    const bool is_known =
        node->domain.empty() || node->domain == kMicrosoftDomain || IsStopGradient(*node);
    if (!is_known || view.steps.size() == kMostSteps) return {};
    if (node->op_type == "DequantizeLinear" || node->op_type == "QuantizeLinear") {
      view.quantized = true;
    } else if (node->Is("Transpose") && IsMatrix(value)) {
      if (View(*node).IntList("perm") != Ints{0, 1}) view.transposed = !view.transposed;
    } else if (!node->Is("Identity") && !node->Is("Cast") && !node->Is("CastLike") &&
               !IsStopGradient(*node)) {
      return {};
    }
    view.quantized |= !IsFloat(value.dtype());
    view.steps.push_back(value);
    value = View(*node).x();
  }
  if (!value || value.def()->tensor == nullptr) return {};
  view.weight = value;
  view.quantized |= !IsFloat(value.dtype());
  return view;
}

std::optional<WeightProduct> AsWeightProduct(const Node& node) {
  const NodeView n = View(node);
  if (node.Is("MatMul") || node.Is("Gemm")) return FloatProduct(n);
  if (node.Is("Mul")) return RescaledIntegerProduct(node);
  if (node.IsMicrosoft("MatMulNBits")) return PackedProduct(n);
  if (node.IsMicrosoft("DynamicQuantizeMatMul")) return Quantized(ProductWith(n.x(0), n.x(1)));
  if (node.IsMicrosoft("MatMulIntegerToFloat")) return DynamicallyQuantizedProduct(node);
  if (!node.IsMicrosoft("FusedMatMul") && !node.IsMicrosoft("FusedGemm") &&
      !node.IsMicrosoft("Attention")) {
    return std::nullopt;
  }
  std::optional<WeightProduct> product = FloatProduct(n);
  if (product) product->is_fused = true;
  return product;
}

std::optional<WeightProduct> AsWeightLayer(const Node& node) {
  const NodeView n = View(node);
  if (node.Is("Conv")) return Convolution(n, n.x(1));
  if (node.Is("Gather") && IsFloat(n.y().dtype())) return Lookup(n);
  if (node.IsMicrosoft("GatherBlockQuantized")) return PackedLookup(n);
  // onnxruntime's quantizers dequantize a table after the lookup.
  const Node* gather = node.Is("DequantizeLinear") ? ProducerIf(n.x(), "Gather") : nullptr;
  return gather == nullptr ? AsWeightProduct(node) : Lookup(View(*gather));
}

std::optional<WeightProduct> HeadOf(Value output) {
  while (const Node* node = Producer(output)) {
    if (std::optional<WeightProduct> product = AsWeightProduct(*node)) return product;
    if (std::optional<WeightProduct> layer = StaticallyQuantizedLayer(*node)) return layer;
    if (std::optional<WeightProduct> layer = DynamicallyQuantizedConvolution(*node)) return layer;
    if (node->Is("Conv") && HasOnePixel(node->inputs[0]))
      return Convolution(View(*node), node->inputs[1]);
    output = node->Is("If") ? Subgraph(*node, "else_branch").outputs[OutputIndex(output)]
                            : PassedOn(*node);
  }
  return std::nullopt;
}

}  // namespace onnxgrad
