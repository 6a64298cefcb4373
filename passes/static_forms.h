// Spellings for compilers, in a model whose shapes are all numbers.

#ifndef ONNXGRAD_PASSES_STATIC_FORMS_H_
#define ONNXGRAD_PASSES_STATIC_FORMS_H_

#include "ir/graph.h"

namespace onnxgrad {

// Takes a lowered graph, and replaces the uses of operators that ONNX-MLIR does not list with
// equivalent ones that it does. That costs a runtime nothing but views. Casts from bool and
// integers stay: the replacement would be a Where, which is ten times slower on onnxruntime.
Values UseStaticForms(Arena& arena, const Values& roots, int opset);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_STATIC_FORMS_H_
