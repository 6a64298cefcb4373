// Makes generated nodes read each size from the first tensor that has it. A runtime evaluates a
// Shape only when its result is due, and would keep each activation alive just for that.

#ifndef ONNXGRAD_PASSES_MEMORY_SHARE_SIZES_H_
#define ONNXGRAD_PASSES_MEMORY_SHARE_SIZES_H_

#include "ir/rewrite.h"

namespace onnxgrad {

// This is a hook for one run of Simplify.
Rewriter::Hook SizeSharer();

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_MEMORY_SHARE_SIZES_H_
