// Arithmetic on float tensors. A tensor counts as a matrix with a row for each index of its first
// axis.

#ifndef ONNXGRAD_PARAMETERS_ADAPTERS_MATRIX_H_
#define ONNXGRAD_PARAMETERS_ADAPTERS_MATRIX_H_

#include <Eigen/Core>

#include "base/tensor.h"

namespace onnxgrad {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

absl::StatusOr<Matrix> ReadMatrix(const Tensor& tensor);

// Without `dims`, the tensor has those of the matrix.
TensorPtr MatrixTensor(const Matrix& matrix, DType dtype, Ints dims = {});

// `weight + left @ right`. The weight is read, a block at a time, only when the sum is.
TensorPtr PlusProduct(const TensorPtr& weight, Matrix left, Matrix right);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_ADAPTERS_MATRIX_H_
