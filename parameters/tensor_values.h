// Compares the elements of weights, a bounded part at a time.

#ifndef ONNXGRAD_PARAMETERS_TENSOR_VALUES_H_
#define ONNXGRAD_PARAMETERS_TENSOR_VALUES_H_

#include "base/tensor.h"

namespace onnxgrad {

// Whether both have the same type, shape and bytes. False if one cannot be read.
bool AreEqual(const Tensor& a, const Tensor& b);

// Whether a float tensor holds one number throughout, as fresh biases and norms do.
bool IsUniform(const Tensor& tensor);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_TENSOR_VALUES_H_
