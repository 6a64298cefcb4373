// GridSample, DeformConv and STFT: operators that gather their operands from computed places.

#include <algorithm>
#include <string>

#include "base/dim.h"
#include "base/text.h"
#include "blocks/expansions/expansions.h"
#include "blocks/expansions/node_check.h"
#include "blocks/expansions/taps.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

// Taps multiply with every axis, so more axes than these fit in no memory.
Ints ImageRanks() { return AxisRange(3, 11); }

// Keys' cubic convolution, with a = -0.75.
Taps CubicTaps(Value coordinate) {
  constexpr double kA = -0.75;
  const auto near = [](Value d) { return ((kA + 2) * d - (kA + 3)) * d * d + 1; };
  const auto far = [](Value d) { return ((kA * d - 5 * kA) * d + 8 * kA) * d - 4 * kA; };
  const Value column = Unsqueeze(coordinate, {-1});
  const Value low = Op("Floor", {column});
  const Value t = column - low;
  return {Concat({low - 1, low, low + 1, low + 2}, -1),
          Concat({far(t + 1), near(t), near(1 - t), far(2 - t)}, -1)};
}

struct Sampler {
  std::string mode = "linear";
  std::string padding = "zeros";
  bool align_corners = false;

  // Brings a coordinate into an axis of `size` pixels.
  Value Inside(Value coordinate, Value size) const {
    if (padding == "reflection") {
      const double mirror = align_corners ? 0 : -0.5;
      const Value span = Max(align_corners ? size - 1 : size, 1);
      const Value distance = Abs(coordinate - mirror);
      const Value phase = distance - Op("Floor", {distance / (2 * span)}) * (2 * span);
      coordinate = Where(phase < span, phase, 2 * span - phase) + mirror;
    }
    return Confine(coordinate, 0, size - 1);
  }

  Taps AxisTaps(Value coordinate, Value size) const {
    if (padding != "reflection") {
      // No tap reaches this far, and an infinite coordinate would make the weights NaN.
      coordinate = Confine(coordinate, -3, size + 2);
    }
    Taps taps;
    if (mode == "nearest") {
      taps.index = Unsqueeze(Op("Round", {coordinate}), {-1});
      taps.weight = FullLike(taps.index, 1);
    } else if (mode == "cubic") {
      taps = CubicTaps(coordinate);
    } else {
      taps = LinearTaps(padding == "zeros" ? coordinate : Inside(coordinate, size));
    }
    const Value inside = Inside(taps.index, size);
    if (padding == "zeros") taps.weight = Where(Equal(inside, taps.index), taps.weight, 0);
    return {Cast(inside, DType::kInt64), taps.weight};
  }

  // `images` is [batch, channels, ...]. There is one coordinate per further axis, in pixels, each
  // of the shape [batch, places...]. The result is [batch, channels, places...].
  Value Sample(Value images, const Values& coordinates) const {
    const int64_t rank = coordinates.front().rank();
    Taps taps = {AlongAxis(Iota(SizeOf(images, 0)), 0, rank + 1), Value()};
    int64_t axis = 2;
    for (const Value coordinate : coordinates) {
      Taps along = AxisTaps(coordinate, ExtentOf(images, axis, coordinate.dtype()));
      along.weight = Cast(along.weight, images.dtype());
      taps = CombineTaps(taps, along, SizeOf(images, axis++));
    }
    return MoveAxis(ReduceSum(ReadTaps(images, taps), {rank}, false), rank, 1);
  }
};

Values GridSample(const NodeView& n) {
  NodeCheck check(n);
  check.Inputs(2, {{"X", ImageRanks()}, {"grid", ImageRanks()}})
      .OneOf("mode", {"linear", "nearest", "cubic"})
      .OneOf("padding_mode", {"zeros", "border", "reflection"})
      .That(IsFloat(n.x().dtype()), "only images of floats are supported");
  if (check.failed()) return check.Refusal();
  const int64_t rank = n.x().rank();
  Shape grid_shape(rank);
  grid_shape.front() = n.x().dim(0);
  grid_shape.back() = rank - 2;
  if (check.HasShape(n.x(1), grid_shape).failed()) return check.Refusal();

  const Sampler sampler = {n.String("mode", "linear"), n.String("padding_mode", "zeros"),
                           n.Int("align_corners") != 0};
  const Value grid = Widen(n.x(1));
  Values coordinates;
  for (int64_t axis = 2; axis < rank; ++axis) {
    // The grid lists the innermost axis first, and spans the image from -1 to 1.
    const Value shifted = Gather(grid, n.builder().Index(rank - 1 - axis), rank - 1) + 1;
    const Value size = ExtentOf(n.x(), axis, grid.dtype());
    coordinates.push_back(sampler.align_corners ? shifted / 2 * (size - 1)
                                                : (shifted * size - 1) / 2);
  }
  return {Cast(sampler.Sample(Widen(n.x()), coordinates), n.x().dtype())};
}

struct ConvGeometry {
  Ints strides;
  Ints dilations;
  Ints pads;
};

void CheckDeformConv(const NodeView& n, const ConvGeometry& geometry, NodeCheck& check) {
  const Value x = n.x();
  const Value weights = n.x(1);
  const int64_t axes = x.rank() - 2;
  const auto has = [](const Ints& list, int64_t count, int64_t least) {
    return std::ssize(list) == count && std::ranges::min(list) >= least;
  };
  const int64_t groups = n.Int("group", 1);
  const int64_t offset_groups = n.Int("offset_group", 1);
  check.That(weights.rank() == x.rank(), "X and W must have the same rank")
      .That(has(geometry.strides, axes, 1) && has(geometry.dilations, axes, 1) &&
                has(geometry.pads, 2 * axes, 0),
            "each spatial axis needs a positive stride and dilation, and two pads of 0 or more")
      .That(MayDivide(groups, weights.dim(0)) && !Differ(weights.dim(1) * groups, x.dim(1)),
            "its group does not fit the channels of X and W")
      .That(MayDivide(offset_groups, x.dim(1)), "its offset_group must divide the channels of X");
  if (check.failed()) return;
  const Shape kernel(weights.shape().begin() + 2, weights.shape().end());
  const Ints declared = n.IntList("kernel_shape");
  check.That(declared.empty() || !ShapesDiffer(Shape(declared.begin(), declared.end()), kernel),
             "its kernel_shape differs from that of W");
  Shape shape = {x.dim(0), Product(kernel) * offset_groups};
  for (int64_t i = 0; i < axes; ++i) {
    const Dim padded = x.dim(i + 2) + geometry.pads[i] + geometry.pads[axes + i];
    const Dim reach = (kernel[i] - 1) * geometry.dilations[i] + 1;
    shape.push_back(FloorDiv(padded - reach, geometry.strides[i]) + 1);
  }
  check.HasShape(n.x(3), {weights.dim(0)}).HasShape(n.x(4), shape);
  shape[1] = shape[1] * axes;
  check.HasShape(n.x(2), shape);
}

// The product of the sizes from `first_axis` on.
Value SizeFrom(Value x, int64_t first_axis) {
  Value size = SizeOf(x, first_axis);
  for (int64_t axis = first_axis + 1; axis < x.rank(); ++axis) size = size * SizeOf(x, axis);
  return size;
}

Values DeformConv(const NodeView& n) {
  NodeCheck check(n);
  const Ints ranks = ImageRanks();
  check.Inputs(3, {{"X", ranks}, {"W", ranks}, {"offset", ranks}, {"B", {1}}, {"mask", ranks}})
      .Positive("group", 1)
      .Positive("offset_group", 1);
  if (check.failed()) return check.Refusal();
  const int64_t rank = n.x().rank();
  const int64_t axes = rank - 2;
  const ConvGeometry geometry = {n.IntList("strides", Ints(axes, 1)),
                                 n.IntList("dilations", Ints(axes, 1)),
                                 n.IntList("pads", Ints(2 * axes, 0))};
  CheckDeformConv(n, geometry, check);
  if (check.failed()) return check.Refusal();

  // Each offset group is sampled as an image of its own, at [kernel..., output...] places.
  const Value x = Widen(n.x());
  const Value weights = Widen(n.x(1));
  const int64_t offset_groups = n.Int("offset_group", 1);
  const Value batch = SizeOf(x, 0);
  const Value image_count = batch * offset_groups;
  const Value kernel = ShapeOf(weights, 2, rank);
  const Value output = ShapeOf(n.x(2), 2, rank);
  const Value offsets = Reshape(Widen(n.x(2)), {image_count, kernel, axes, output});
  Values coordinates;
  for (int64_t i = 0; i < axes; ++i) {
    const Value within = Iota(SizeOf(weights, i + 2)) * geometry.dilations[i];
    const Value corner = Iota(SizeOf(n.x(2), i + 2)) * geometry.strides[i] - geometry.pads[i];
    const Value regular = AlongAxis(within, i, 2 * axes) + AlongAxis(corner, axes + i, 2 * axes);
    coordinates.push_back(Gather(offsets, n.builder().Index(i), 1 + axes) +
                          Cast(regular, x.dtype()));
  }
  Value columns = Sampler().Sample(
      Reshape(x, {image_count, SizeOf(x, 1) / offset_groups, ShapeOf(x, 2, rank)}), coordinates);
  if (n.x(4)) columns = columns * Reshape(Widen(n.x(4)), {image_count, 1, kernel, output});

  const int64_t groups = n.Int("group", 1);
  const Value filters = SizeOf(weights, 0);
  const Value depth = SizeFrom(weights, 1);
  Value y = MatMul(Reshape(weights, {groups, filters / groups, depth}),
                   Reshape(columns, {batch, groups, depth, SizeFrom(n.x(2), 2)}));
  y = Reshape(y, {batch, filters, output});
  if (n.x(3)) y = y + PerChannel(Widen(n.x(3)), y);
  return {Cast(y, n.x().dtype())};
}

Values Stft(const NodeView& n) {
  NodeCheck check(n);
  // Exporters leave out the last axis of a real signal, and onnxruntime accepts that.
  check.Inputs(
      2, {{"signal", {2, 3}}, {"frame_step", {0, 1}}, {"window", {1}}, {"frame_length", {0, 1}}});
  if (check.failed()) return check.Refusal();
  const Value signal = Widen(n.x().rank() == 2 ? Unsqueeze(n.x(), {2}) : n.x());
  const Value window = n.x(2);
  const auto as_size = [](Value scalar) { return Reshape(Cast(scalar, DType::kInt64), {1}); };
  const Value step = as_size(n.x(1));
  Value length = n.x(3) ? as_size(n.x(3)) : SizeOf(signal, 1);
  if (window) {
    if (const auto given = n.x(3) ? length.constant_ints() : std::nullopt) {
      check.HasShape(window, Shape(given->begin(), given->end()));
    }
    length = SizeOf(window, 0);
  }
  const Value slack = SizeOf(signal, 1) - length;
  check.That(step.constant_scalar().value_or(1) > 0, "its frame_step must be positive")
      .That(length.constant_scalar().value_or(1) > 0 && slack.constant_scalar().value_or(0) >= 0,
            "its frames must not be empty or longer than the signal")
      .That(!Differ(signal.dim(2), 1) || !Differ(signal.dim(2), 2),
            "the last axis of its signal must have the size 1 (real) or 2 (complex)");
  if (check.failed()) return check.Refusal();

  const Value starts = Iota(slack / step + 1) * step;
  Value frames = Gather(signal, Unsqueeze(starts, {1}) + Iota(length), 1);
  if (window) frames = frames * Unsqueeze(Widen(window), {1});
  // DFT computes half a spectrum only of real signals.
  const bool onesided = n.Int("onesided", 1) != 0;
  const bool real = signal.dim(2).Is(1);
  Value spectrum =
      Op("DFT", {frames, Value(), n.builder().Index(2)}, {{"onesided", onesided && real ? 1 : 0}});
  if (onesided && !real) spectrum = Slice(spectrum, 2, 0, length / 2 + 1);
  return {Cast(spectrum, n.x().dtype())};
}

}  // namespace

void AddSamplingExpansions(Expansions& table) {
  table[{"", "GridSample"}] = GridSample;
  table[{"", "DeformConv"}] = DeformConv;
  table[{"", "STFT"}] = Stft;
}

}  // namespace onnxgrad
