// Arithmetic on float tensors. A tensor counts as a matrix with a row for each index of its first
// axis. Each result is computed only when its bytes are read, in float64, and rounded once.

#ifndef ONNXGRAD_BASE_MATRIX_H_
#define ONNXGRAD_BASE_MATRIX_H_

#include <cstdint>
#include <vector>

#include "base/tensor.h"

namespace onnxgrad {

// `scale` times a matrix or its transpose, placed within a larger matrix.
struct MatrixBlock {
  TensorPtr tensor;
  int64_t row = 0;
  int64_t column = 0;
  double scale = 1;
  bool transposed = false;
};

int64_t ColumnCount(const Tensor& tensor);

// A matrix of these blocks, with zeros around them. It is computed whole, so it should be small.
TensorPtr BlockMatrix(DType dtype, Ints dims, std::vector<MatrixBlock> blocks);

// `weight + left @ right`. The weight is read a few rows at a time.
TensorPtr PlusProduct(const TensorPtr& weight, const TensorPtr& left, const TensorPtr& right);

// `matrix` has two axes, and is read a band at a time.
TensorPtr TransposedTensor(const TensorPtr& matrix);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BASE_MATRIX_H_
