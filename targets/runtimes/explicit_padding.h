// Forms of convolutions and poolings that leave a runtime no choice about their padding. Kernels
// differ in what they make of the usual forms, and a gradient can be right for only one reading.

#ifndef ONNXGRAD_TARGETS_RUNTIMES_EXPLICIT_PADDING_H_
#define ONNXGRAD_TARGETS_RUNTIMES_EXPLICIT_PADDING_H_

#include "ir/graph.h"

namespace onnxgrad {

// A stride well above the kernel's size makes ONNX's formula for the padding negative. Some kernels
// then shift their windows, each by another amount, and some ignore dilations in that formula. The
// gradient rules never pad by less than nothing, as in TensorFlow, so the forward node must not.
//
// Returns that padding as the second input of Pad, or nothing if kernels agree on it.
Value DisputedSamePads(const NodeView& n);
Value PaddedInput(const NodeView& n, Value x, Value pads);

// Returns the node's outputs with that padding made explicit, or nothing if kernels agree on it.
std::optional<Values> SpellOutSamePadding(const NodeView& n);

// With ceil_mode and count_include_pad, onnxruntime 1.19.2 also counts what overhangs the padding.
//
// Returns an AveragePool over a padded input, or nothing if the node is no such pooling.
std::optional<Values> SpellOutCountedPadding(const NodeView& n);

// With ceil_mode, a last window that would start in the padding does not count. Shape inference
// counts it before opset 22, and so do some kernels; a runtime then folds Shape to a wrong size.
//
// Returns the node's outputs cut to the windows that count, or nothing if no other can exist.
std::optional<Values> DropWindowsInPadding(const NodeView& n);

}  // namespace onnxgrad

#endif  // ONNXGRAD_TARGETS_RUNTIMES_EXPLICIT_PADDING_H_
