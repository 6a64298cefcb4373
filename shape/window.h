// The sliding window of a convolution or a pooling.

#ifndef ONNXGRAD_SHAPE_WINDOW_H_
#define ONNXGRAD_SHAPE_WINDOW_H_

#include <optional>
#include <string>

#include "onnxgrad/builder.h"

namespace onnxgrad {

// The attributes, with defaults filled in: one entry for each spatial axis.
struct Window {
  Shape kernel;
  Ints strides;
  Ints dilations;
  Ints pads_before;
  Ints pads_after;
  std::string auto_pad;

  int64_t rank() const { return std::ssize(strides); }
  bool pads_to_same() const { return auto_pad.starts_with("SAME"); }

  // How far the dilated kernel reaches.
  Dim Reach(int64_t axis) const { return (kernel[axis] - 1) * dilations[axis] + 1; }
};

// Without a kernel_shape attribute, the kernel's sizes are those of `weight`. Nothing, and a
// recorded fault, if an attribute does not fit `rank` spatial axes.
std::optional<Window> ReadWindow(const NodeView& n, int64_t rank, Value weight = {});

}  // namespace onnxgrad

#endif  // ONNXGRAD_SHAPE_WINDOW_H_
