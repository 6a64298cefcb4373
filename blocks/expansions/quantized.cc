// Operators on quantized tensors, spelled with the few whose rules pass a gradient straight
// through.

#include "blocks/expansions/expansions.h"
#include "blocks/expansions/node_check.h"
#include "blocks/expansions/packed_matrix.h"
#include "blocks/indexing.h"
#include "ir/graph.h"

namespace onnxgrad {
namespace {

// A list of scales runs along `axis`.
Value Dequantized(Value x, Value scale, Value zero_point, int64_t axis = 0) {
  return Op("DequantizeLinear", {x, Cast(scale, DType::kFloat32), zero_point}, {{"axis", axis}});
}

// The inputs from `first` on are a tensor, its scale and its zero point.
Value Dequantized(const NodeView& n, size_t first, int64_t axis = 0) {
  return Dequantized(n.x(first), n.x(first + 1), n.x(first + 2), axis);
}

// The inputs from `first` on are the result's scale and zero point. Without the latter, the result
// has the type of the first input.
Value Requantized(const NodeView& n, size_t first, Value y) {
  const Value zero = n.x(first + 1) ? n.x(first + 1) : n.builder().Scalar(0, n.x().dtype());
  return Op("QuantizeLinear", {y, Cast(n.x(first), DType::kFloat32), zero});
}

// A bias of integers has the product of the two operands' scales.
Value RealBias(const NodeView& n, size_t index) {
  return n.x(index) ? Cast(n.x(index), DType::kFloat32) * (n.x(1) * n.x(4)) : Value();
}

// The operator that works on windows of the first input, which may have its channels last.
Value OverWindows(const NodeView& n, const std::string& op_type, Operands others = {}) {
  Attributes attributes = n.attributes();
  attributes.erase("channels_last");
  const bool channels_last = n.Int("channels_last") != 0;
  const Value x = Dequantized(n, 0, 1);
  others.insert(others.begin(), channels_last ? MoveAxis(x, -1, 1) : x);
  const Value y = Op(op_type, others, attributes);
  return channels_last ? MoveAxis(y, 1, -1) : y;
}

Values ExpandQLinearConv(const NodeView& n) {
  return {Requantized(n, 6, OverWindows(n, "Conv", {Dequantized(n, 3), RealBias(n, 8)}))};
}

// The operator of ai.onnx whose name follows "QLinear".
std::string RealOperator(const NodeView& n) { return n.op_type().substr(sizeof("QLinear") - 1); }

Values ExpandUnary(const NodeView& n) {
  return {Requantized(n, 3, Op(RealOperator(n), {Dequantized(n, 0)}, n.attributes()))};
}

Values ExpandBinary(const NodeView& n) {
  return {Requantized(n, 6,
                      Op(RealOperator(n), {Dequantized(n, 0), Dequantized(n, 3)}, n.attributes()))};
}

Values ExpandPool(const NodeView& n) {
  return {Requantized(n, 3, OverWindows(n, RealOperator(n)))};
}

Values ExpandQLinearSoftmax(const NodeView& n) {
  const Value x = Dequantized(n, 0);
  const Attributes axis = {{"axis", n.Int("axis", -1)}};
  // Before opset 13, Softmax worked on all axes from `axis` on at once.
  const Value y = n.Int("opset") < 13 ? ReshapeLike(Op("Softmax", {Op("Flatten", {x}, axis)}), x)
                                      : Op("Softmax", {x}, axis);
  return {Requantized(n, 3, y)};
}

Values ExpandQLinearConcat(const NodeView& n) {
  Operands parts;
  for (size_t i = 2; i < n.inputs().size(); i += 3) parts.emplace_back(Dequantized(n, i));
  return {Requantized(n, 0, n.builder().Op("Concat", parts, n.attributes())[0])};
}

Values ExpandQLinearWhere(const NodeView& n) {
  return {Requantized(n, 7, Where(n.x(), Dequantized(n, 1), Dequantized(n, 4)))};
}

// Alpha scales the bias too. Without a scale of its own, the result is a float.
Values ExpandQGemm(const NodeView& n) {
  Attributes attributes = n.attributes();
  attributes.emplace("beta", n.Float("alpha", 1));
  const Value b = Dequantized(n, 3, n.Int("transB") != 0 ? 0 : 1);
  const Value y = Op("Gemm", {Dequantized(n, 0), b, RealBias(n, 6)}, attributes);
  return {n.x(7) ? Requantized(n, 7, y) : y};
}

Values ExpandQAttention(const NodeView& n) {
  const auto real = [&](size_t tensor, size_t scale, size_t zero_point) {
    return Cast(Dequantized(n.x(tensor), n.x(scale), n.x(zero_point), -1), n.x(3).dtype());
  };
  return ExpandAs(n, kMicrosoftDomain, "Attention",
                  {real(0, 3, 6), real(1, 4, 7), n.x(2), n.x(5), n.x(8)});
}

Values ExpandQEmbedLayerNormalization(const NodeView& n) {
  Values inputs = {n.x(0), n.x(1)};
  for (size_t i = 2; i < 7; ++i)
    inputs.push_back(n.x(i) ? Dequantized(n.x(i), n.x(i + 6), n.x(i + 11)) : Value());
  inputs.push_back(n.x(7));
  return ExpandAs(n, kMicrosoftDomain, "EmbedLayerNormalization", inputs);
}

// Its weights are those of LSTM transposed, with a scale for each direction or for each column.
Values ExpandDynamicQuantizeLstm(const NodeView& n) {
  NodeCheck check(n);
  for (const size_t i : {1, 2, 8, 9, 10, 11})
    check.That(static_cast<bool>(n.x(i)), "it needs both weights, with scales and zero points");
  if (check.failed()) return check.Refusal();
  const auto real = [&n](size_t index, size_t scale) {
    const Value weights = Transpose(n.x(index), {0, 2, 1});
    const auto by_row = [&](Value x) {
      return Flat(Expand(Reshape(x, {SizeOf(weights, 0), -1}), {ShapeOf(weights, 0, 2)}));
    };
    return ReshapeLike(Dequantized(Rows(weights), by_row(n.x(scale)), by_row(n.x(scale + 1))),
                       weights);
  };
  return ExpandAs(n, "", "LSTM",
                  {n.x(), real(1, 8), real(2, 10), n.x(3), n.x(4), n.x(5), n.x(6), n.x(7)});
}

Value ScaledProduct(Value a, Value b, Value a_zero, Value b_zero, Value scale, Value bias) {
  const Value y = Cast(Op("MatMulInteger", {a, b, a_zero, b_zero}), scale.dtype()) * scale;
  return bias ? y + bias : y;
}

Values ExpandDynamicQuantizeMatMul(const NodeView& n) {
  const Values a = n.builder().Op("DynamicQuantizeLinear", {n.x()}, {}, 3);
  return {ScaledProduct(a[0], n.x(1), a[2], n.x(3), a[1] * n.x(2), n.x(4))};
}

Values AsStandard(const NodeView& n) {
  return {Op(n.op_type(), {n.x(0), n.x(1), n.x(2)}, n.attributes())};
}

}  // namespace

void AddQuantizedExpansions(Expansions& table) {
  table[{"", "QLinearConv"}] = ExpandQLinearConv;
  table[{"", "QLinearMatMul"}] = [](const NodeView& n) {
    return Values{Requantized(n, 6, MatMul(Dequantized(n, 0, -2), Dequantized(n, 3, -1)))};
  };
  table[{kMicrosoftDomain, "QLinearConv"}] = ExpandQLinearConv;
  table[{kMicrosoftDomain, "QLinearAdd"}] = ExpandBinary;
  table[{kMicrosoftDomain, "QLinearMul"}] = ExpandBinary;
  table[{kMicrosoftDomain, "QLinearSigmoid"}] = ExpandUnary;
  table[{kMicrosoftDomain, "QLinearLeakyRelu"}] = ExpandUnary;
  table[{kMicrosoftDomain, "QLinearAveragePool"}] = ExpandPool;
  table[{kMicrosoftDomain, "QLinearGlobalAveragePool"}] = ExpandPool;
  table[{kMicrosoftDomain, "QLinearSoftmax"}] = ExpandQLinearSoftmax;
  table[{kMicrosoftDomain, "QLinearConcat"}] = ExpandQLinearConcat;
  table[{kMicrosoftDomain, "QLinearWhere"}] = ExpandQLinearWhere;
  table[{kMicrosoftDomain, "QGemm"}] = ExpandQGemm;
  table[{kMicrosoftDomain, "QAttention"}] = ExpandQAttention;
  table[{kMicrosoftDomain, "QEmbedLayerNormalization"}] = ExpandQEmbedLayerNormalization;
  table[{kMicrosoftDomain, "DynamicQuantizeLSTM"}] = ExpandDynamicQuantizeLstm;
  table[{kMicrosoftDomain, "QuantizeLinear"}] = AsStandard;
  table[{kMicrosoftDomain, "DequantizeLinear"}] = AsStandard;
  table[{kMicrosoftDomain, "MatMulNBits"}] = [](const NodeView& n) {
    return Values{PackedProduct(n)};
  };
  table[{kInternalDomain, "TiledPackedGrad"}] = [](const NodeView& n) {
    return Values{PackedProductGradient(n)};
  };
  table[{kMicrosoftDomain, "GatherBlockQuantized"}] = [](const NodeView& n) {
    return Values{UnpackedRows(n)};
  };
  table[{kMicrosoftDomain, "DynamicQuantizeMatMul"}] = ExpandDynamicQuantizeMatMul;
  table[{kMicrosoftDomain, "MatMulIntegerToFloat"}] = [](const NodeView& n) {
    return Values{ScaledProduct(n.x(0), n.x(1), n.x(4), n.x(5), n.x(2) * n.x(3), n.x(6))};
  };
}

}  // namespace onnxgrad
