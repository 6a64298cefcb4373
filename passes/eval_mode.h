// Puts Dropout and BatchNormalization into inference mode.

#ifndef ONNXGRAD_PASSES_EVAL_MODE_H_
#define ONNXGRAD_PASSES_EVAL_MODE_H_

#include "ir/graph.h"

namespace onnxgrad {

// With `keeps_dropout`, a Dropout stays as a node whose training_mode input is blank, which is the
// form of ONNX Runtime's own eval models. Otherwise it goes.
Values ToEvalMode(Arena& arena, const Values& roots, bool keeps_dropout = false);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_EVAL_MODE_H_
