#include "blocks/normalize.h"

#include "blocks/indexing.h"
#include "ir/dtype.h"

namespace onnxgrad {

Value Widen(Value x) { return Cast(x, AccumulatorType(x.dtype())); }

Normalized Normalize(Value x, const Ints& axes, double epsilon, bool centered) {
  Normalized result;
  Value deviation = Widen(x);
  if (centered) {
    result.mean = ReduceMean(deviation, axes);
    deviation = deviation - result.mean;
  }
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

Ints AxesBesideChannels(Value x) {
  Ints axes = AxisRange(0, x.rank());
  std::erase(axes, 1);
  return axes;
}

Value PerChannel(Value list, Value x) { return Unsqueeze(list, AxisRange(1, x.rank() - 1)); }

}  // namespace onnxgrad
