// Lets Gemm transpose its matrices, so that no weight and no gradient is copied for it.

#ifndef ONNXGRAD_PASSES_FOLD_TRANSPOSES_H_
#define ONNXGRAD_PASSES_FOLD_TRANSPOSES_H_

#include "ir/graph.h"

namespace onnxgrad {

// Looks at the nodes from `first_id` on.
Values FoldTransposes(Arena& arena, const Values& roots, size_t first_id = 0);

// The transpose of a Gemm without a bias, as one Gemm.
Value TransposedGemm(const NodeView& product);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_FOLD_TRANSPOSES_H_
