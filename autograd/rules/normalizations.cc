// Normalizations, in closed form.

#include "autograd/rules.h"
#include "blocks/indexing.h"
#include "blocks/kernels.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

double Epsilon(const Backward& n) { return n.Float("epsilon", 1e-5); }

Grads LayerNormRule(Backward& n) {
  const Ints axes = AxisRange(n.x().axis(n.Int("axis", -1)), n.x().rank());
  Normalized x = Normalize(n.x(), axes, Epsilon(n), n.op_type() == "LayerNormalization");
  if (n.y(1) && n.y(2) && n.y(1).dtype() == x.unit.dtype()) {
    x = {.unit = (Widen(n.x()) - n.y(1)) * n.y(2), .mean = n.y(1), .inverse_deviation = n.y(2)};
  }
  const DType dtype = x.unit.dtype();
  const Value dy = Cast(n.dy(), dtype);
  Value dx = NormalizeGradient(x, dy * Cast(n.x(1), dtype), axes);
  const auto share = [&](size_t output) {
    return Cast(n.dy(output), dtype) / CountOver(n.x(), axes, dtype);
  };
  if (n.has_dy(1)) dx = dx + share(1);
  if (n.has_dy(2)) dx = dx - share(2) * x.inverse_deviation * x.inverse_deviation * x.unit;
  return {dx, dy * x.unit, dy};
}

Grads InstanceNormRule(Backward& n) {
  const Ints axes = AxisRange(2, n.x().rank());
  if (axes.empty()) return {n.builder().Fail("its input has no spatial axis")};
  return ChannelNormGradients(Normalize(n.x(), axes, Epsilon(n)), n.x(1), n.dy(), axes);
}

// The statistics are inputs like any other: the dynamo exporter computes them from the batch.
Grads InferenceBatchNormRule(Backward& n) {
  const Value x = Widen(n.x());
  const auto wide = [&](size_t input) { return Cast(n.x(input), x.dtype()); };
  const Value inverse = Op("Reciprocal", {Sqrt(wide(4) + Epsilon(n))});
  const Normalized given{.centered = x - PerChannel(wide(3), x),
                         .inverse_deviation = PerChannel(inverse, x)};
  Grads grads = ChannelNormGradients(given, n.x(1), n.dy(), {});
  grads.push_back(-grads[2] * wide(1) * inverse);
  grads.push_back(grads[1] * wide(1) * inverse * inverse * -0.5);
  return grads;
}

Grads BatchNormRule(Backward& n) {
  if (n.Int("training_mode") == 0) return InferenceBatchNormRule(n);
  const Ints axes = AxesBesideChannels(n.x());
  const Normalized x = Normalize(n.x(), axes, Epsilon(n));
  Grads grads = n.y(4) ? Kernel("BatchNormalizationGrad", {n.dy(), n.x(), n.x(1), n.y(3), n.y(4)},
                                {{"epsilon", Epsilon(n)}}, {n.x(), n.x(1), n.x(2)})
                       : ChannelNormGradients(x, n.x(1), n.dy(), axes);
  const double momentum = n.Float("momentum", 0.9);
  const auto share = [&](size_t output) {
    const DType dtype = x.unit.dtype();
    return PerChannel(Cast(n.dy(output), dtype), n.x()) * (1 - momentum) /
           CountOver(n.x(), axes, dtype);
  };
  if (n.has_dy(1)) grads[0] = grads[0] + share(1);
  if (n.has_dy(2)) grads[0] = grads[0] + share(2) * 2 * (Widen(n.x()) - x.mean);
  grads.push_back(n.dy(1) * momentum);
  grads.push_back(n.dy(2) * momentum);
  return grads;
}

}  // namespace

void AddNormalizationRules(Rules& rules) {
  rules.Add("LayerNormalization", LayerNormRule).Broadcasts().KnownRanks();
  rules.Add("RMSNormalization", LayerNormRule).Broadcasts().KnownRanks();
  rules.Add("InstanceNormalization", InstanceNormRule);
  rules.Add("BatchNormalization", BatchNormRule);
  rules.Add(kMicrosoftDomain, "BatchNormInternal", BatchNormRule);
}

}  // namespace onnxgrad
