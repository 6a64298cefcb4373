// Keeps a runtime from turning all quantized weights into floats at once.

#ifndef ONNXGRAD_PASSES_MEMORY_LATE_WEIGHTS_H_
#define ONNXGRAD_PASSES_MEMORY_LATE_WEIGHTS_H_

#include "ir/graph.h"

namespace onnxgrad {

// DequantizeLinear of a large weight has no input that orders it. Here its scale waits for the
// activation that the weight is multiplied with.
Values DequantizeLate(Arena& arena, const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_MEMORY_LATE_WEIGHTS_H_
