// The first values of new parameters.

#ifndef ONNXGRAD_BASE_RANDOM_TENSOR_H_
#define ONNXGRAD_BASE_RANDOM_TENSOR_H_

#include <string>

#include "base/tensor.h"

namespace onnxgrad {

// The values follow from `start` and `label` alone, on every platform, and are made only as they
// are read. `dtype` is float32 or float64.
TensorPtr RandomTensor(DType dtype, const Ints& dims, const Start& start, const std::string& label);

// How PyTorch starts the weight and the bias of a layer with that many inputs.
Start StartOfLayer(int64_t inputs);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BASE_RANDOM_TENSOR_H_
