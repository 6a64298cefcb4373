// Trades time for memory: the backward pass rebuilds activations rather than keep them.

#ifndef ONNXGRAD_PASSES_RECOMPUTE_H_
#define ONNXGRAD_PASSES_RECOMPUTE_H_

#include "ir/graph.h"

namespace onnxgrad {

// `forward` are the roots that the forward pass computes. Runs last, since merging equal nodes
// would undo it.
Values Recompute(Arena& arena, const Values& roots, const Values& forward);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_RECOMPUTE_H_
