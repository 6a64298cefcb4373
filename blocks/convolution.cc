#include "blocks/convolution.h"

#include <algorithm>

#include "base/dim.h"
#include "base/tensor.h"
#include "blocks/indexing.h"

namespace onnxgrad {
namespace {

Value SwapLeadingAxes(Value x) { return MoveAxis(x, 0, 1); }

}  // namespace

Value SpatialSizes(Value x) { return ShapeOf(x, 2, x.rank()); }

Sliding::Sliding(const NodeView& n, const Window& window, Value large, Value small,
                 Value kernel_sizes)
    : window_(window), groups_(n.Int("group", 1)), kernel_sizes_(kernel_sizes) {
  const Value frame =
      (SpatialSizes(small) - 1) * window.strides + (kernel_sizes - 1) * window.dilations + 1;
  const Value excess = frame - SpatialSizes(large);
  before_ = n.builder().List(window.pads_before);
  if (window.pads_to_same() || n.has("output_shape")) {
    const Value total = Max(excess + n.IntList("output_padding", Ints(window.rank())), 0);
    before_ = window.auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
  }
  after_ = excess - before_;
}

Value Sliding::Frame(Value large) const { return PadOrCrop(large, 2, before_, after_); }

Value Sliding::Convolve(Value x, Value before, Value after, Value weight, const Ints& strides,
                        const Ints& dilations) const {
  Attributes attributes = {{"strides", strides}, {"dilations", dilations}, {"group", groups_}};
  const std::optional<Ints> pads = Concat({before, after}, 0).constant_ints();
  if (pads && std::ranges::min(*pads) >= 0) {
    attributes.emplace("pads", *pads);
  } else {
    x = PadOrCrop(x, 2, before, after);
  }
  return Op("Conv", {x, weight}, attributes);
}

Value Sliding::Shrink(Value large, Value weight) const {
  return Convolve(large, before_, after_, weight, window_.strides, window_.dilations);
}

// The kernel read backwards, with inputs and outputs swapped within each group.
Value Sliding::Mirrored(Value weight) const {
  const Value outputs = SizeOf(weight, 0) / groups_;
  Value taps = Reshape(weight, {groups_, outputs, SizeOf(weight, 1), -1});
  if (!taps.dim(3).Is(1)) taps = Flip(taps, 3);
  return Reshape(Transpose(taps, {0, 2, 1, 3}),
                 {SizeOf(weight, 1) * groups_, outputs, kernel_sizes_});
}

Value Sliding::Spread(Value small, Value weight) const {
  // Without strides this is a plain convolution, which runtimes do faster.
  if (std::ranges::count(window_.strides, 1) == window_.rank()) {
    const Value reach = (kernel_sizes_ - 1) * window_.dilations;
    return Convolve(small, reach - before_, reach - after_, Mirrored(weight), window_.strides,
                    window_.dilations);
  }
  Attributes attributes = {
      {"strides", window_.strides}, {"dilations", window_.dilations}, {"group", groups_}};
  // ConvTranspose crops by itself, and extends its end by less than a stride.
  const std::optional<Ints> pads = Concat({before_, Max(after_, 0)}, 0).constant_ints();
  const std::optional<Ints> extra = Max(-after_, 0).constant_ints();
  if (pads && extra && std::ranges::min(*pads) >= 0 &&
      std::ranges::equal(*extra, window_.strides, std::less())) {
    attributes.insert({{"pads", *pads}, {"output_padding", *extra}});
    return Op("ConvTranspose", {small, weight}, attributes);
  }
  return PadOrCrop(Op("ConvTranspose", {small, weight}, attributes), 2, -before_, -after_);
}

// Each form is the fastest that onnxruntime has for its kind of convolution.
Value Sliding::WeightGradient(Value large, Value small) const {
  constexpr int64_t kMostTaps = 27;
  constexpr int64_t kFewestChannels = 16;
  const Value frame = Frame(large);
  if (groups_ > 1) {
    return large.dim(1).Is(groups_) ? DepthwiseWeightGradient(frame, small)
                                    : WeightGradientByConvolution(frame, small);
  }
  const std::optional<Ints> kernel = kernel_sizes_.constant_ints();
  const int64_t taps = (kernel ? ElementCount(*kernel) : std::nullopt).value_or(0);
  if (taps == 1 && window_.strides == *kernel) return PointwiseWeightGradient(frame, small);
  if (taps > 0 && taps <= kMostTaps && AtMost(kFewestChannels, large.dim(1))) {
    return WeightGradientByTaps(frame, small, *kernel);
  }
  return WeightGradientByConvolution(frame, small);
}

Value Sliding::PointwiseWeightGradient(Value frame, Value small) const {
  const auto planes = [](Value x) {
    return Reshape(x, {ShapeOf(x, 0, 2), Op("ReduceProd", {SpatialSizes(x)})});
  };
  const Value by_sample = MatMul(planes(small), SwapLastAxes(planes(frame)));
  return Unsqueeze(ReduceSum(by_sample, {0}, /*keep_dims=*/false), AxisRange(2, frame.rank()));
}

// One matrix product for each position in the kernel, with what that position reads.
Value Sliding::WeightGradientByTaps(Value frame, Value small, const Ints& kernel) const {
  const Value pixels = MoveAxis(frame, 1, -1);
  const Value outputs = Op("Flatten", {SwapLeadingAxes(small)});
  const Value span = (SpatialSizes(small) - 1) * window_.strides + 1;
  Values taps;
  for (int64_t tap = 0; tap < ElementCount(kernel); ++tap) {
    Ints starts(kernel.size());
    for (int64_t axis = window_.rank() - 1, rest = tap; axis >= 0; rest /= kernel[axis--]) {
      starts[axis] = rest % kernel[axis] * window_.dilations[axis];
    }
    const Value read = Op("Slice", {pixels, starts, span + starts, AxisRange(1, 1 + window_.rank()),
                                    window_.strides});
    taps.push_back(Unsqueeze(Op("Gemm", {outputs, Rows(read)}), {1}));
  }
  return Reshape(SwapLastAxes(Concat(taps, 1)), {SizeOf(small, 1), SizeOf(frame, 1), kernel});
}

// Each plane of each sample is convolved with its own gradients, and the samples are summed.
Value Sliding::DepthwiseWeightGradient(Value frame, Value small) const {
  const std::optional<int64_t> batch = frame.dim(0).constant();
  // A group count is an attribute, so it cannot follow a batch size that varies.
  if (batch.value_or(0) == 0) return WeightGradientByConvolution(frame, small);
  const Value planes = Reshape(frame, {1, *batch * groups_, SpatialSizes(frame)});
  const Value kernels = Reshape(small, {SizeOf(small, 1) * *batch, 1, SpatialSizes(small)});
  const Value by_sample = Op("Conv", {planes, kernels},
                             {{"strides", window_.dilations},
                              {"dilations", window_.strides},
                              {"group", *batch * groups_}});
  return ReduceSum(Reshape(by_sample, {*batch, SizeOf(small, 1), 1, kernel_sizes_}), {0},
                   /*keep_dims=*/false);
}

// A convolution in which the batch is summed over as channels are, and `small` is the kernel.
Value Sliding::WeightGradientByConvolution(Value frame, Value small) const {
  if (groups_ == 1) {
    frame = SwapLeadingAxes(frame);
  } else {
    const Value batch = SizeOf(frame, 0);
    const Value per_group = SizeOf(frame, 1) / groups_;
    Ints permutation = AxisRange(0, frame.rank() + 1);
    std::swap(permutation[0], permutation[2]);
    const Value grouped =
        Transpose(Reshape(frame, {batch, groups_, per_group, SpatialSizes(frame)}), permutation);
    frame = Reshape(grouped, {per_group, batch * groups_, SpatialSizes(frame)});
  }
  const Attributes steps = {
      {"strides", window_.dilations}, {"dilations", window_.strides}, {"group", groups_}};
  return SwapLeadingAxes(Op("Conv", {frame, SwapLeadingAxes(small)}, steps));
}

}  // namespace onnxgrad
