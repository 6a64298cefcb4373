// Gradients as values. That of a sequence is a sequence, that of an optional is that of its
// content, and that of a quantized tensor is float32.

#ifndef ONNXGRAD_AUTOGRAD_COTANGENTS_H_
#define ONNXGRAD_AUTOGRAD_COTANGENTS_H_

#include "onnxgrad/builder.h"

namespace onnxgrad {

Type GradientType(Value primal);
Value ZeroGradient(Value primal);
Value AddGradients(Value a, Value b);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_COTANGENTS_H_
