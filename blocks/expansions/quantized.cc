// Operators on quantized tensors, spelled with the few whose rules pass a gradient straight
// through.

#include "blocks/expansions/expansions.h"
#include "blocks/expansions/packed_matrix.h"
#include "ir/graph.h"

namespace onnxgrad {
namespace {

// The inputs from `first` on are a tensor, its scale and its zero point.
Value Dequantized(const NodeView& n, size_t first, int64_t axis) {
  const Value scale = Cast(n.x(first + 1), DType::kFloat32);
  return Op("DequantizeLinear", {n.x(first), scale, n.x(first + 2)}, {{"axis", axis}});
}

Value Requantized(const NodeView& n, Value y) {
  return Op("QuantizeLinear", {y, Cast(n.x(6), DType::kFloat32), n.x(7)});
}

Values ExpandQLinearConv(const NodeView& n) {
  const Value bias = n.x(8) ? Cast(n.x(8), DType::kFloat32) * (n.x(1) * n.x(4)) : Value();
  return {Requantized(
      n, Op("Conv", {Dequantized(n, 0, 1), Dequantized(n, 3, 0), bias}, n.attributes()))};
}

Value ScaledProduct(Value a, Value b, Value a_zero, Value b_zero, Value scale, Value bias) {
  const Value y = Cast(Op("MatMulInteger", {a, b, a_zero, b_zero}), scale.dtype()) * scale;
  return bias ? y + bias : y;
}

Values ExpandDynamicQuantizeMatMul(const NodeView& n) {
  const Values a = n.builder().Op("DynamicQuantizeLinear", {n.x()}, {}, 3);
  return {ScaledProduct(a[0], n.x(1), a[2], n.x(3), a[1] * n.x(2), n.x(4))};
}

Values ExpandMatMulNBits(const NodeView& n) {
  const Value matrix = UnpackedMatrix(n);
  const Value y = MatMul(n.x(), Transpose(matrix, {1, 0}));
  return {n.x(5) ? y + n.x(5) : y};
}

Values AsStandard(const NodeView& n) {
  return {Op(n.op_type(), {n.x(0), n.x(1), n.x(2)}, n.attributes())};
}

}  // namespace

void AddQuantizedExpansions(Expansions& table) {
  table[{"", "QLinearConv"}] = ExpandQLinearConv;
  table[{"", "QLinearMatMul"}] = [](const NodeView& n) {
    return Values{Requantized(n, MatMul(Dequantized(n, 0, -2), Dequantized(n, 3, -1)))};
  };
  table[{kMicrosoftDomain, "QuantizeLinear"}] = AsStandard;
  table[{kMicrosoftDomain, "DequantizeLinear"}] = AsStandard;
  table[{kMicrosoftDomain, "MatMulNBits"}] = ExpandMatMulNBits;
  table[{kMicrosoftDomain, "DynamicQuantizeMatMul"}] = ExpandDynamicQuantizeMatMul;
  table[{kMicrosoftDomain, "MatMulIntegerToFloat"}] = [](const NodeView& n) {
    return Values{ScaledProduct(n.x(0), n.x(1), n.x(4), n.x(5), n.x(2) * n.x(3), n.x(6))};
  };
}

}  // namespace onnxgrad
