// Tells which axis of a tensor holds its features or classes, from the layer that made them.

#ifndef ONNXGRAD_LOSS_FEATURE_AXIS_H_
#define ONNXGRAD_LOSS_FEATURE_AXIS_H_

#include <optional>

#include "ir/graph.h"

namespace onnxgrad {

// Where an axis of the node's input lies in its output, if it stays whole. The node transposes or
// reshapes.
std::optional<int64_t> AxisAfter(const NodeView& n, int64_t axis);

// The axis along which the last layer before `x` wrote its outputs, if that shows.
std::optional<int64_t> FeatureAxis(Value x);

// The axis of the classes of `scores`: the last layer's, or else the only one that `sizes` allow.
// `sizes` is the shape of the scores before any dim was pinned.
std::optional<int64_t> ClassAxis(Value scores, const Shape& sizes);

}  // namespace onnxgrad

#endif  // ONNXGRAD_LOSS_FEATURE_AXIS_H_
