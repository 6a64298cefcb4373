// Trades time for memory: the backward pass rebuilds activations rather than keep them.

#ifndef ONNXGRAD_PASSES_MEMORY_RECOMPUTE_H_
#define ONNXGRAD_PASSES_MEMORY_RECOMPUTE_H_

#include "ir/graph.h"

namespace onnxgrad {

// `forward` are the roots that the forward pass computes. Runs last, since merging equal nodes
// would undo it.
//
// Large quantized weights are always dequantized again, as their floats would outweigh the model.
// Without `activations`, nothing else is rebuilt.
Values Recompute(Arena& arena, const Values& roots, const Values& forward, bool activations);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_MEMORY_RECOMPUTE_H_
