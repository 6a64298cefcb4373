// Shapes of convolutions, poolings and Resize.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/dim.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "shape/rules.h"
#include "shape/window.h"

namespace onnxgrad {
namespace {

Dim WindowCount(const Window& window, int64_t axis, const Dim& size, bool round_up) {
  const int64_t stride = window.strides[axis];
  if (window.pads_to_same()) return CeilDiv(size, stride);
  const Dim room = size + window.pads_before[axis] + window.pads_after[axis] - window.Reach(axis);
  // A window that overhangs the whole input is counted differently by different runtimes.
  if (room.constant().value_or(0) < 0) return {};
  if (!round_up) return FloorDiv(room, stride) + 1;
  // Runtimes drop a last window that starts in the padding, but older opsets' inference does not.
  const Dim count = CeilDiv(room, stride) + 1;
  const bool last_counts = AtMost((count - 1) * stride + 1, size + window.pads_before[axis]);
  return last_counts ? count : Dim();
}

std::optional<Window> ConvWindow(Inference& n) {
  if (!n.HasRanks(2, 3)) return std::nullopt;
  if (n.x(0).rank() != n.x(1).rank() || n.Int("group", 1) < 1) {
    n.Fail(Text(Describe(n.x(0)), " and ", Describe(n.x(1)),
                " must have the same rank, and group must be positive"));
    return std::nullopt;
  }
  return ReadWindow(n, n.x().rank() - 2, n.x(1));
}

void RequireChannels(Inference& n, Value value, int64_t axis, const Dim& channels) {
  if (!Differ(value.dim(axis), channels)) return;
  n.Fail(Text("axis ", axis, " of ", Describe(value), " must have the size ", channels,
              ", for the weight ", Describe(n.x(1)), " in ", Count(n.Int("group", 1), "group")));
}

void ConvShape(Inference& n) {
  const std::optional<Window> window = ConvWindow(n);
  if (!window) return;
  if (n.Int("group", 1) == 1) {
    n.Match({n.x(), 1}, {n.x(1), 1});
  } else {
    RequireChannels(n, n.x(), 1, n.x(1).dim(1) * n.Int("group", 1));
  }
  if (n.op_type() == "Conv") RequireChannels(n, n.x(2), 0, n.x(1).dim(0));
  Shape& shape = n.out().shape.emplace(Shape{n.x().dim(0), n.x(1).dim(0)});
  for (int64_t axis = 0; axis < window->rank(); ++axis) {
    shape.push_back(WindowCount(*window, axis, n.x().dim(axis + 2), /*round_up=*/false));
  }
}

void ConvTransposeShape(Inference& n) {
  const std::optional<Window> window = ConvWindow(n);
  if (!window) return;
  const Ints extra = n.IntList("output_padding", Ints(window->rank()));
  const Ints asked = n.IntList("output_shape");
  if (std::ssize(extra) != window->rank() || (!asked.empty() && asked.size() < extra.size())) {
    return n.Fail("output_padding and output_shape need one entry for each spatial axis");
  }
  n.Match({n.x(), 1}, {n.x(1), 0});
  Shape& shape = n.out().shape.emplace(Shape{n.x().dim(0), n.x(1).dim(1) * n.Int("group", 1)});
  RequireChannels(n, n.x(2), 0, shape[1]);
  for (int64_t axis = 0; axis < window->rank(); ++axis) {
    const Dim size = n.x().dim(axis + 2);
    const Dim full = (size - 1) * window->strides[axis] + window->Reach(axis) + extra[axis];
    if (!asked.empty()) {
      shape.emplace_back(asked[asked.size() - extra.size() + axis]);
    } else if (window->pads_to_same()) {
      // Runtimes and ONNX's inference disagree where there is nothing to crop, or extra padding.
      const Dim same = size * window->strides[axis];
      shape.push_back(extra[axis] == 0 && AtMost(same, full) ? same : Dim());
    } else {
      shape.push_back(full - window->pads_before[axis] - window->pads_after[axis]);
    }
  }
}

void PoolShape(Inference& n) {
  if (n.types().size() > 1) n.out(1).dtype = DType::kInt64;
  if (!n.HasRanks(1, 3)) return;
  const std::optional<Window> window = ReadWindow(n, n.x().rank() - 2);
  if (!window) return;
  Shape shape = n.x().shape();
  for (int64_t axis = 0; axis < window->rank(); ++axis) {
    shape[axis + 2] = WindowCount(*window, axis, shape[axis + 2], n.Int("ceil_mode") != 0);
  }
  for (Type& type : n.types()) type.shape = shape;
}

void GlobalPoolShape(Inference& n) {
  if (!n.HasRanks(1, 2)) return;
  Shape& shape = n.out().shape.emplace(n.x().shape());
  std::fill(shape.begin() + 2, shape.end(), 1);
}

Dim Scaled(const Dim& size, std::optional<double> scale) {
  constexpr int64_t kDenominator = 1024;
  constexpr double kLargest = 1e12;
  if (!scale || !(*scale > 0 && *scale < kLargest)) return {};
  if (const double numerator = *scale * kDenominator; numerator == std::floor(numerator)) {
    return FloorDiv(size * static_cast<int64_t>(numerator), kDenominator);
  }
  // Otherwise the size is known only if the precision of the product does not matter.
  const double product = static_cast<double>(size.constant().value_or(0)) * *scale;
  const bool exact = size.constant() && product < kLargest &&
                     std::floor(product) == std::floor(static_cast<float>(product));
  return exact ? Dim(static_cast<int64_t>(product)) : Dim();
}

void ResizeShape(Inference& n) {
  if (!n.HasRanks(1)) return;
  Ints axes(n.x().rank());
  std::iota(axes.begin(), axes.end(), 0);
  axes = n.Axes(n.IntList("axes", axes), n.x().rank());
  Shape& shape = n.out().shape.emplace(n.x().shape());
  const bool by_sizes = n.x(3) && !n.x(3).dim(0).Is(0);
  const Value operand = n.x(by_sizes ? 3 : 2);
  if (!operand || Differ(operand.dim(0), std::ssize(axes))) {
    return n.Fail("it needs scales or sizes, with one entry for each resized axis");
  }
  // Scales are no parameters, so they may be read although they are a float initializer.
  if (operand.def()->tensor != nullptr) TrackContents(operand);
  const std::optional<Contents>& given = BakeContents(operand);
  const bool crops = n.String("coordinate_transformation_mode") == "tf_crop_and_resize";
  const bool stretches = n.String("keep_aspect_ratio_policy", "stretch") == "stretch";
  for (size_t i = 0; i < axes.size(); ++i) {
    Dim& dim = shape[axes[i]];
    if (!given || given->size() != axes.size() || (by_sizes ? !stretches : crops)) {
      dim = Dim();
    } else {
      dim = by_sizes ? (*given)[i].integer : Scaled(dim, (*given)[i].real);
    }
  }
}

}  // namespace

std::optional<Window> ReadWindow(const NodeView& n, int64_t rank, Value weight) {
  constexpr int64_t kLargest = int64_t{1} << 30;
  bool fits = true;
  const auto read = [&](const char* name, int64_t count, int64_t least) {
    Ints list = n.IntList(name, Ints(count, least));
    const auto in_range = [&](int64_t entry) { return entry >= least && entry <= kLargest; };
    if (std::ssize(list) == count && std::ranges::all_of(list, in_range)) return list;
    n.builder().Fail(
        Text("its ", name, " ", list, " must be ", Count(count, "number"), " of at least ", least));
    fits = false;
    return Ints(count, least);
  };
  Window window{.strides = read("strides", rank, 1),
                .dilations = read("dilations", rank, 1),
                .auto_pad = n.String("auto_pad", "NOTSET")};
  Ints pads = read("pads", 2 * rank, 0);
  if (window.auto_pad == "VALID") pads.assign(pads.size(), 0);
  window.pads_before.assign(pads.begin(), pads.begin() + rank);
  window.pads_after.assign(pads.begin() + rank, pads.end());
  const Ints kernel = read("kernel_shape", rank, 1);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const bool from_weight = weight && !n.has("kernel_shape");
    window.kernel.push_back(from_weight ? weight.dim(axis + 2) : kernel[axis]);
    if (fits && Differ(window.kernel[axis], weight.dim(axis + 2))) {
      n.builder().Fail(Text("its kernel_shape ", kernel, " is not that of ", Describe(weight)));
      fits = false;
    }
  }
  return fits ? std::optional(window) : std::nullopt;
}

void AddWindowShapes(ShapeRules& rules) {
  rules["Conv"] = ConvShape;
  rules["ConvInteger"] = [](Inference& n) {
    ConvShape(n);
    n.out().dtype = DType::kInt32;
  };
  rules["ConvTranspose"] = ConvTransposeShape;
  rules["MaxPool"] = rules["AveragePool"] = rules["LpPool"] = PoolShape;
  rules["GlobalMaxPool"] = rules["GlobalAveragePool"] = rules["GlobalLpPool"] = GlobalPoolShape;
  rules["Resize"] = ResizeShape;
}

}  // namespace onnxgrad
