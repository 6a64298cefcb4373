// Lets a mask wait for the backward pass in place of the activation that it is made from.

#ifndef ONNXGRAD_PASSES_MEMORY_EARLY_MASKS_H_
#define ONNXGRAD_PASSES_MEMORY_EARLY_MASKS_H_

#include "ir/graph.h"

namespace onnxgrad {

// ReLU6's gradient compares its input with its output. A runtime does so only when the result is
// due, and keeps the input until then, which is four times the mask's size. Here the output
// waits for the mask, which has the forward pass compute that.
//
// Comes after Simplify. Sizes that are all numbers would be folded, so those stay as they are.
Values ComputeMasksEarly(Arena& arena, const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_MEMORY_EARLY_MASKS_H_
