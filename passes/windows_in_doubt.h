// Convolutions and poolings on whose windows runtimes, or their kernels and their shape inference,
// do not agree. A gradient can only be right for one reading.

#ifndef ONNXGRAD_PASSES_WINDOWS_IN_DOUBT_H_
#define ONNXGRAD_PASSES_WINDOWS_IN_DOUBT_H_

#include "ir/graph.h"

namespace onnxgrad {

// A stride well above the kernel's size makes ONNX's formula for the padding negative. Some kernels
// then shift their windows, each by another amount, and some ignore dilations in that formula. The
// gradient rules never pad by less than nothing, as in TensorFlow, so the forward node must not.
//
// Returns the node's outputs with that padding made explicit, or nothing if it is not in doubt.
std::optional<Values> SpellOutSamePadding(const Node& node);

// With ceil_mode and count_include_pad, onnxruntime 1.19.2 also counts what overhangs the padding.
//
// Returns an AveragePool over a padded input, or nothing if the node is no such pooling.
std::optional<Values> SpellOutCountedPadding(const Node& node);

// With ceil_mode, a last window that would start in the padding does not count. Shape inference
// counts it before opset 22, and so do some kernels; a runtime then folds Shape to a wrong size.
//
// Returns the node's outputs cut to the windows that count, or nothing if no other can exist.
std::optional<Values> DropWindowsInPadding(const Node& node);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_WINDOWS_IN_DOUBT_H_
