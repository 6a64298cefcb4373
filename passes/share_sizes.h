// Makes generated nodes read each size from the first tensor that has it. A runtime evaluates a
// Shape only when its result is due, and would keep each activation alive just for that.

#ifndef ONNXGRAD_PASSES_SHARE_SIZES_H_
#define ONNXGRAD_PASSES_SHARE_SIZES_H_

#include "ir/graph.h"

namespace onnxgrad {

Values ShareSizes(Arena& arena, const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_SHARE_SIZES_H_
