// Finds spelled-out functions whose gradient is better taken whole than step by step.

#ifndef ONNXGRAD_PASSES_RECOGNIZE_H_
#define ONNXGRAD_PASSES_RECOGNIZE_H_

#include "ir/graph.h"

namespace onnxgrad {

Values RecognizeComposites(Arena& arena, const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_RECOGNIZE_H_
