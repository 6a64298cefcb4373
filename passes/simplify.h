// Removes copies, folds what inference has computed already, and merges equal nodes.

#ifndef ONNXGRAD_PASSES_SIMPLIFY_H_
#define ONNXGRAD_PASSES_SIMPLIFY_H_

#include "ir/graph.h"
#include "ir/rewrite.h"

namespace onnxgrad {

// `constants` are tensors without an identity worth keeping, which may be merged too.
// `prefer` sees each node first, and may replace it. That spares a pass of its own, and with it a
// copy of the graph. Nodes before `first_id` stay as they are.
Values Simplify(Arena& arena, const Values& roots, const Values& constants,
                const Rewriter::Hook& prefer = nullptr, size_t first_id = 0);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_SIMPLIFY_H_
