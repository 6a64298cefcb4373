// Lets Gemm transpose its matrices, so that no weight and no gradient is copied for it.

#ifndef ONNXGRAD_PASSES_FOLD_TRANSPOSES_H_
#define ONNXGRAD_PASSES_FOLD_TRANSPOSES_H_

#include "ir/graph.h"

namespace onnxgrad {

Values FoldTransposes(Arena& arena, const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_FOLD_TRANSPOSES_H_
