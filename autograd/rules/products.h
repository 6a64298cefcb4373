// The gradients of matrix products and convolutions, which their quantized forms share.

#ifndef ONNXGRAD_AUTOGRAD_RULES_PRODUCTS_H_
#define ONNXGRAD_AUTOGRAD_RULES_PRODUCTS_H_

#include "onnxgrad/gradients.h"

namespace onnxgrad {

// Not yet summed over broadcast batch axes.
Grads MatMulGradients(Value a, Value b, Value dy);

// Those of the input and the weight, for a node that has Conv's attributes.
Grads ConvGradients(const Backward& n, Value x, Value weight);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_RULES_PRODUCTS_H_
