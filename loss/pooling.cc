#include "loss/pooling.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/dim.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"
#include "loss/feature_axis.h"

namespace onnxgrad {
namespace {

// The one axis beside the first that has several elements.
std::optional<int64_t> OnlyLongAxis(Value x) {
  for (int64_t axis = 1; axis < x.rank(); ++axis) {
    const int64_t size = x.dim(axis).constant().value_or(0);
    if (size > 1 && Product(std::span(x.shape()).subspan(1)).Is(size)) return axis;
  }
  return std::nullopt;
}

Ints PooledAxes(Value x, const Pooling& pooling) {
  Ints axes = AxisRange(1, x.rank());
  std::erase(axes, pooling.feature_axis);
  return axes;
}

Value MeanOfRealPositions(Value x, const Pooling& pooling) {
  const int64_t padded_axis = pooling.padding->axis;
  const Value is_real = RealPositions(x, *pooling.padding);
  Ints other_axes = AxisRange(1, x.rank());
  std::erase(other_axes, padded_axis);
  // Selected away, not multiplied away: the features of padding may be NaN.
  Value sum = ReduceSum(Where(Unsqueeze(is_real, other_axes), x, 0), {padded_axis});
  sum = ReduceMean(sum, PooledAxes(x, pooling), /*keep_dims=*/false);
  return sum / Max(ReduceSum(Cast(is_real, x.dtype()), {1}), 1);
}

}  // namespace

int64_t ExampleAxis(Value x, const Ports& inputs) {
  if (!x.has_rank() || x.rank() < 3) return 0;
  const auto is_named_batch = [](const Dim& dim) {
    return absl::StrContains(absl::AsciiStrToLower(dim.ToString()), "batch");
  };
  if (is_named_batch(x.dim(0)) || is_named_batch(x.dim(1))) return is_named_batch(x.dim(0)) ? 0 : 1;
  const auto first = std::ranges::find_if(
      inputs, [](const Port& port) { return port.value.has_rank() && port.value.rank() > 1; });
  if (first == inputs.end()) return 0;
  const Dim batch = first->value.dim(0);
  return !Same(x.dim(0), batch) && Same(x.dim(1), batch) ? 1 : 0;
}

Value ExamplesFirst(Value x, int64_t example_axis) {
  return example_axis == 0 ? x : MoveAxis(x, example_axis, 0);
}

absl::StatusOr<Pooling> ChoosePooling(Value features, const ImportedModel& model,
                                      const Options& options, std::optional<int64_t> feature_axis) {
  const int64_t rank = features.rank();
  const std::optional<int64_t> only_long = OnlyLongAxis(features);
  if (only_long && rank > 3) return Pooling{*only_long, Pool::kMean};
  if (!feature_axis) feature_axis = FeatureAxis(features);
  // Where no layer tells, ONNX has tokens first and pixels last.
  if (feature_axis.value_or(0) == 0) feature_axis = only_long.value_or(rank == 3 ? 2 : 1);
  Pooling pooling{*feature_axis, rank > 2 ? options.pool : std::nullopt};
  if (pooling.pool != Pool::kMean) return pooling;
  ASSIGN_OR_RETURN(pooling.padding, FindPadding(features, PooledAxes(features, pooling), model,
                                                options.padding_mask));
  return pooling;
}

Value Pooled(Value features, const Pooling& pooling) {
  const int64_t last = features.rank() - 1;
  Value x = Widen(features);
  if (pooling.pool == Pool::kMean) {
    if (pooling.padding) return MeanOfRealPositions(x, pooling);
    return ReduceMean(x, PooledAxes(x, pooling), /*keep_dims=*/false);
  }
  if (pooling.feature_axis != last) x = MoveAxis(x, pooling.feature_axis, last);
  while (pooling.pool == Pool::kFirst && x.has_rank() && x.rank() > 2)
    x = Gather(x, x.builder().Index(0), 1);
  return x;
}

}  // namespace onnxgrad
