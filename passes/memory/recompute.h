// Trades time for memory: the backward pass rebuilds activations rather than keep them.

#ifndef ONNXGRAD_PASSES_MEMORY_RECOMPUTE_H_
#define ONNXGRAD_PASSES_MEMORY_RECOMPUTE_H_

#include "ir/graph.h"
#include "passes/memory/recompute_plan.h"

namespace onnxgrad {

// `forward` are the roots that the forward pass computes. Large quantized weights are always
// dequantized again, as their floats would outweigh the model.
Values Recompute(Arena& arena, const Values& roots, const Values& forward, Rebuilt rebuilt);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_MEMORY_RECOMPUTE_H_
