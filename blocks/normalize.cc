#include "blocks/normalize.h"

#include "base/dtype.h"
#include "blocks/indexing.h"

namespace onnxgrad {

Value Widen(Value x) { return Cast(x, AccumulatorType(x.dtype())); }

Normalized Normalize(Value x, const Ints& axes, double epsilon, bool centered) {
  Normalized result;
  Value deviation = Widen(x);
  if (centered) {
    result.mean = ReduceMean(deviation, axes);
    deviation = deviation - result.mean;
  }
  result.centered = deviation;
  result.variance = ReduceMean(deviation * deviation, axes);
  result.inverse_deviation = Op("Reciprocal", {Sqrt(result.variance + epsilon)});
  result.unit = deviation * result.inverse_deviation;
  return result;
}

Value NormalizeGradient(const Normalized& normalized, Value unit_gradient, const Ints& axes) {
  const Value gradient = Widen(unit_gradient);
  Value projected = gradient - normalized.unit * ReduceMean(gradient * normalized.unit, axes);
  if (normalized.mean) projected = projected - ReduceMean(gradient, axes);
  return projected * normalized.inverse_deviation;
}

Values ChannelNormGradients(const Normalized& x, Value scale, Value dy, const Ints& axes) {
  dy = Widen(dy);
  const Ints others = AxesBesideChannels(dy);
  const Value inverse = x.inverse_deviation;
  const Value factor = PerChannel(Cast(scale, dy.dtype()), dy) * inverse;
  const Ints summed = axes.empty() ? others : axes;
  const Value sum = ReduceSum(dy, summed);
  const Value correlation = ReduceSum(dy * x.centered, summed) * inverse;
  Value dx = dy * factor;
  if (!axes.empty()) {
    const Value count = CountOver(dy, axes, dy.dtype());
    const Value projected = dy - x.centered * (correlation * inverse / count);
    dx = axes == others ? ChannelAffine(projected, Flat(factor), Flat(-factor * sum / count))
                        : (projected - sum / count) * factor;
  }
  const auto total = [&](Value by_sample) {
    return ReshapeLike(summed == others ? by_sample : ReduceSum(by_sample, {0}), scale);
  };
  return {dx, total(correlation), total(sum)};
}

Value ChannelAffine(Value x, Value factor, Value offset) {
  if (x.dtype() != DType::kFloat32 || x.rank() < 3)
    return x * PerChannel(factor, x) + PerChannel(offset, x);
  // A variance and an epsilon that add up to exactly 1.
  return Op("BatchNormalization", {x, factor, offset, ZerosLike(factor), FullLike(factor, 0.5)},
            {{"epsilon", 0.5}});
}

Ints AxesBesideChannels(Value x) {
  Ints axes = AxisRange(0, x.rank());
  std::erase(axes, 1);
  return axes;
}

Value PerChannel(Value list, Value x) { return Unsqueeze(list, AxisRange(1, x.rank() - 1)); }

}  // namespace onnxgrad
