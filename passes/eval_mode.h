// Puts Dropout and BatchNormalization into inference mode.

#ifndef ONNXGRAD_PASSES_EVAL_MODE_H_
#define ONNXGRAD_PASSES_EVAL_MODE_H_

#include "ir/graph.h"

namespace onnxgrad {

Values ToEvalMode(Arena& arena, const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_EVAL_MODE_H_
