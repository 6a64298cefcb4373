// RoiAlign and MaxRoiPool. The bins of different regions hold different numbers of samples, so all
// are padded to the largest number by repeating their last one.

#include <algorithm>

#include "blocks/expansions/expansions.h"
#include "blocks/expansions/node_check.h"
#include "blocks/expansions/taps.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

constexpr int64_t kHeightAxis = 2;
constexpr int64_t kWidthAxis = 3;

// One column of the regions, as [regions, 1, 1].
Value Column(Value regions, int64_t index) {
  return Unsqueeze(Slice(regions, 1, index, index + 1), {2});
}

// 0, 1, ..., bins - 1 as [1, bins, 1].
Value BinNumbers(Builder builder, int64_t bins, DType dtype) {
  return AlongAxis(Cast(Iota(builder.Index(bins)), dtype), 1, 3);
}

// 0, 1, ... up to below the largest of `counts`, in their type, and at least the 0.
Value SampleNumbers(Value counts) {
  const Value one = counts.builder().List({1});
  const Value most = Op("ReduceMax", {Concat({Flat(Cast(counts, DType::kInt64)), one}, 0)});
  return Cast(Iota(most), counts.dtype());
}

// Makes the taps' rows count through all images of the batch.
Taps InBatch(const Taps& rows, Value image_numbers, Value images) {
  return {rows.index + Cast(image_numbers, DType::kInt64) * SizeOf(images, kHeightAxis),
          rows.weight};
}

// The largest tap of each bin, as [regions, channels, height, width]. Both arguments are
// [regions, bins, taps]. Of equal taps, the first gets the gradient.
Value LargestTaps(Value images, const Taps& rows, const Taps& columns) {
  const auto spread = [](const Taps& taps, int64_t axis) -> Taps {
    return {Unsqueeze(taps.index, {axis}), taps.weight ? Unsqueeze(taps.weight, {axis}) : Value()};
  };
  const Value read = ReadTaps(
      images, CombineTaps(spread(rows, 2), spread(columns, 1), SizeOf(images, kWidthAxis)));
  const Value largest =
      Op("GatherElements", {read, Op("ArgMax", {read}, {{"axis", 3}})}, {{"axis", 3}});
  return Transpose(Squeeze(largest, {3}), {0, 3, 1, 2});
}

// Averaging is separable, so it takes two matrix products, whose cost does not grow with the number
// of samples.
Value SummedTaps(Value images, const Taps& rows, const Taps& columns) {
  const auto matrix = [](const Taps& taps, Value size) {
    const Value shape = JoinSizes(size.builder(), {ShapeOf(taps.index, 0, 2), size});
    return ScatterAdd(shape, taps.index, taps.weight, 2);
  };
  const Value all_rows = SizeOf(images, 0) * SizeOf(images, kHeightAxis);
  const Value channels = SizeOf(images, 1);
  const Value width = SizeOf(images, kWidthAxis);
  const Value regions = SizeOf(rows.index, 0);
  const Value bin_rows = SizeOf(rows.index, 1);
  const Value strips = MatMul(matrix(rows, all_rows), Reshape(Transpose(images, {0, 2, 1, 3}),
                                                              {all_rows, channels * width}));
  const Value bins = MatMul(Reshape(strips, {regions, bin_rows * channels, width}),
                            SwapLastAxes(matrix(columns, width)));
  return Transpose(Reshape(bins, {regions, bin_rows, channels, SizeOf(columns.index, 1)}),
                   {0, 2, 1, 3});
}

// RoiAlign's taps along one axis, as [regions, bins, taps].
Taps AlignedTaps(const NodeView& n, int64_t axis, int64_t bins, bool average) {
  const bool half_pixel = n.String("coordinate_transformation_mode", "half_pixel") == "half_pixel";
  const Value corners = Widen(n.x(1)) * n.Float("spatial_scale", 1) - (half_pixel ? 0.5 : 0.0);
  const DType dtype = corners.dtype();
  const Value start = Column(corners, kWidthAxis - axis);
  const Value extent = Column(corners, kWidthAxis - axis + 2) - start;
  const Value bin_size = (half_pixel ? extent : Max(extent, 1)) / bins;

  const int64_t ratio = n.Int("sampling_ratio");
  const Value count =
      ratio > 0 ? n.builder().Scalar(static_cast<double>(ratio), dtype) : Op("Ceil", {bin_size});
  const Value numbers =
      ratio > 0 ? Cast(Iota(n.builder().Index(ratio)), dtype) : SampleNumbers(count);
  const Value divisor = Max(count, 1);
  const Value coordinate = start + BinNumbers(n.builder(), bins, dtype) * bin_size +
                           (Min(numbers, divisor - 1) + 0.5) * bin_size / divisor;

  const Value size = ExtentOf(n.x(), axis, dtype);
  const Value counted =
      (coordinate >= -1) & (coordinate <= size) & (average ? numbers < count : count > 0);
  const Value share = average ? Indicator(counted, dtype) / divisor : Indicator(counted, dtype);
  const Taps taps = LinearTaps(Confine(coordinate, 0, size - 1));
  const Operands shape = {SizeOf(corners, 0), bins, SizeOf(numbers, 0) * 2};
  return {Reshape(Cast(Min(taps.index, size - 1), DType::kInt64), shape),
          Reshape(taps.weight * Unsqueeze(share, {3}), shape)};
}

Values RoiAlign(const NodeView& n) {
  NodeCheck check(n);
  check.Inputs(3, {{"X", {4}}, {"rois", {2}}, {"batch_indices", {1}}})
      .HasShape(n.x(1), {n.x(2).dim(0), 4})
      .OneOf("mode", {"avg", "max"})
      .OneOf("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"})
      .Positive("output_height", 1)
      .Positive("output_width", 1);
  // Exporters write -1 as well as 0 for adaptive sampling.
  if (n.Int("sampling_ratio") > 0) check.Positive("sampling_ratio");
  if (check.failed()) return check.Refusal();

  const bool average = n.String("mode", "avg") == "avg";
  const Value images = Widen(n.x());
  const Taps rows = InBatch(AlignedTaps(n, kHeightAxis, n.Int("output_height", 1), average),
                            AlongAxis(n.x(2), 0, 3), images);
  const Taps columns = AlignedTaps(n, kWidthAxis, n.Int("output_width", 1), average);
  // ONNX's "max" is that of the weighted corners, not of the interpolated samples.
  return {Cast((average ? SummedTaps : LargestTaps)(images, rows, columns), n.x().dtype())};
}

// MaxRoiPool's bins along one axis.
struct Windows {
  Taps taps;       // [regions, bins, taps]
  Value occupied;  // [regions, bins, 1]
};

Windows PoolingWindows(const NodeView& n, int64_t axis, int64_t bins) {
  // Bins end where float32 arithmetic puts them, whatever the model's type.
  constexpr DType kType = DType::kFloat32;
  const Value scaled = Cast(n.x(1), kType) * n.Float("spatial_scale", 1);
  const Value corners = Sign(scaled) * Op("Floor", {Abs(scaled) + 0.5});  // Halves away from zero.
  const Value start = Column(corners, kWidthAxis - axis + 1);
  const Value bin_size = Max(Column(corners, kWidthAxis - axis + 3) - start + 1, 1) / bins;
  const Value numbers = BinNumbers(n.builder(), bins, kType);
  const Value size = ExtentOf(n.x(), axis, kType);
  const Value first = Confine(start + Op("Floor", {numbers * bin_size}), 0, size);
  const Value end = Confine(start + Op("Ceil", {(numbers + 1) * bin_size}), 0, size);
  const Value index = Max(Min(first + SampleNumbers(end - first), end - 1), 0);
  return {{Cast(index, DType::kInt64), Value()}, first < end};
}

Values MaxRoiPool(const NodeView& n) {
  const Ints bins = n.IntList("pooled_shape");
  NodeCheck check(n);
  check.Inputs(2, {{"X", {4}}, {"rois", {2}}})
      .HasShape(n.x(1), {Dim(), 5})
      .That(bins.size() == 2 && std::ranges::min(bins) > 0,
            "its pooled_shape must hold two positive sizes");
  if (check.failed()) return check.Refusal();

  const Value images = Widen(n.x());
  const Windows rows = PoolingWindows(n, kHeightAxis, bins[0]);
  const Windows columns = PoolingWindows(n, kWidthAxis, bins[1]);
  const Value largest =
      LargestTaps(images, InBatch(rows.taps, Column(n.x(1), 0), images), columns.taps);
  const Value occupied = Unsqueeze(rows.occupied & SwapLastAxes(columns.occupied), {1});
  return {Cast(Where(occupied, largest, 0), n.x().dtype())};
}

}  // namespace

void AddRegionExpansions(Expansions& table) {
  table[{"", "RoiAlign"}] = RoiAlign;
  table[{"", "MaxRoiPool"}] = MaxRoiPool;
}

}  // namespace onnxgrad
