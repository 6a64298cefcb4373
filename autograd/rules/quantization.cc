// Gradients pass straight through rounding: a quantized tensor is treated as the real numbers that
// it would hold without it. Together, the rules of a QuantizeLinear and DequantizeLinear pair give
// those of PyTorch's fake quantization, for the scale too.

#include "autograd/rules.h"
#include "autograd/rules/products.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"

namespace onnxgrad {
namespace {

// Not a Cast, which runtimes lack for the narrow types.
Value Real(Value x) {
  if (IsFloat(x.dtype()) || IsInteger(x.dtype())) return Cast(x, DType::kFloat32);
  return Op("DequantizeLinear", {x, x.builder().Scalar(1, DType::kFloat32)});
}

// How the scale and the zero point of a node map onto its tensor: whole, by axis or by block.
class Granularity {
 public:
  explicit Granularity(const Backward& n) : n_(n) {}

  Value Spread(Value parameter) const {
    parameter = Real(parameter);
    if (IsBlocked()) return Gather(parameter, Blocks(), axis());
    if (Product(parameter.shape()).Is(1)) return AsScalar(parameter);
    return AlongAxis(parameter, n_.x().axis(axis()), n_.x().rank());
  }

  Value ScaleGradient(Value by_element) const {
    if (!n_.needs(1)) return {};
    if (IsBlocked()) return GatherAdjoint(n_.x(1), Blocks(), by_element, axis());
    return ReshapeLike(SumLike(by_element, Spread(n_.x(1))), n_.x(1));
  }

 private:
  bool IsBlocked() const { return n_.Int("block_size") > 0; }
  int64_t axis() const { return n_.Int("axis", 1); }
  Value Blocks() const { return Iota(SizeOf(n_.x(), axis())) / n_.Int("block_size"); }

  const Backward& n_;
};

Grads QuantizeRule(Backward& n) {
  const Granularity granularity(n);
  const auto range = QuantizedRange(n.y().dtype());
  if (!range) return {n.builder().Fail(Text("it quantizes to ", n.y().dtype()))};
  const Value scale = granularity.Spread(n.x(1));
  const Value steps = Real(n.x()) / scale;
  Value level = Op("Round", {steps});
  if (n.x(2)) level = level + granularity.Spread(n.x(2));
  const Value dx = Where((level >= range->first) & (level <= range->second), n.dy() / scale, 0);
  return {dx, granularity.ScaleGradient(-dx * steps)};
}

Grads DequantizeRule(Backward& n) {
  const Granularity granularity(n);
  const Value dy = Real(n.dy());
  const Value steps = n.x(2) ? Real(n.x()) - granularity.Spread(n.x(2)) : Real(n.x());
  return {dy * granularity.Spread(n.x(1)), granularity.ScaleGradient(dy * steps)};
}

// Input `index` less its zero point, of which a list runs along `axis`.
Value Centered(const Backward& n, size_t index, int64_t axis) {
  const Value x = Real(n.x(index));
  if (!n.x(index + 2)) return x;
  const Value zero = Real(n.x(index + 2));
  return x - (zero.rank() == 1 && x.rank() > 1 ? AlongAxis(zero, axis, x.rank()) : zero);
}

Grads MatMulNBitsRule(Backward& n) {
  if (n.needs(2) || n.needs(3))
    return {n.builder().Fail("its scales and zero points cannot be trained. Freeze them.")};
  Grads gradients(6);
  gradients[0] = n.builder().CustomOp(kInternalDomain, "TiledPackedGrad",
                                      {n.dy(), n.x(1), n.x(2), n.x(3), n.x(4)}, n.attributes(),
                                      {n.x().type()})[0];
  if (n.x(5)) gradients[5] = SumLike(n.dy(), n.x(5));
  return gradients;
}

}  // namespace

void AddQuantizationRules(Rules& rules) {
  using B = Backward&;
  rules.Add("QuantizeLinear", QuantizeRule).Only({0, 1}).Quantizes();
  rules.Add("DequantizeLinear", DequantizeRule).Only({0, 1});
  rules.Add(kMicrosoftDomain, "MatMulNBits", MatMulNBitsRule).Only({0, 2, 3, 5});
  rules.Add(kInternalDomain, "PackedExpertProduct", MatMulNBitsRule).Only({0, 2});
  // Its range is made to fit, so nothing saturates. The scale counts as a constant.
  rules.Add("DynamicQuantizeLinear", [](B n) { return Grads{n.dy() / n.y(1)}; })
      .AnyRank()
      .Quantizes();
  rules
      .Add("MatMulInteger",
           [](B n) { return MatMulGradients(Centered(n, 0, -2), Centered(n, 1, -1), n.dy()); })
      .Broadcasts()
      .KnownRanks()
      .Only({0, 1})
      .Quantizes();
  rules
      .Add("ConvInteger",
           [](B n) { return ConvGradients(n, Centered(n, 0, 1), Centered(n, 1, 0)); })
      .Only({0, 1})
      .Quantizes();
}

}  // namespace onnxgrad
