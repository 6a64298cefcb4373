// Removes copies, folds what inference has computed already, and merges equal nodes.

#ifndef ONNXGRAD_PASSES_SIMPLIFY_H_
#define ONNXGRAD_PASSES_SIMPLIFY_H_

#include "ir/graph.h"

namespace onnxgrad {

// `constants` are tensors without an identity worth keeping, which may be merged too.
Values Simplify(Arena& arena, const Values& roots, const Values& constants);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_SIMPLIFY_H_
