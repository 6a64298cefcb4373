#include "parameters/adapters/matrix.h"

#include <algorithm>
#include <cstring>

#include "base/dtype.h"
#include "base/status.h"

namespace onnxgrad {
namespace {

// Calls `visit` with a zero of the C++ type that stores a float type.
void WithFloatType(DType dtype, const auto& visit) {
  if (dtype == DType::kFloat16) visit(Eigen::half{});
  if (dtype == DType::kBfloat16) visit(Eigen::bfloat16{});
  if (dtype == DType::kFloat32) visit(float{});
  if (dtype == DType::kFloat64) visit(double{});
}

absl::StatusOr<Matrix> ReadRows(const Tensor& tensor, int64_t first, int64_t count) {
  const int64_t columns = ElementCount({tensor.dims.begin() + 1, tensor.dims.end()}).value_or(0);
  const uint64_t row_size = columns * (BitWidth(tensor.dtype) / 8);
  ASSIGN_OR_RETURN(const std::string data,
                   tensor.data.Sub(first * row_size, count * row_size).Read());
  Matrix rows(count, columns);
  WithFloatType(tensor.dtype, [&]<typename T>(T stored) {
    for (size_t i = 0; i < data.size() / sizeof(T); ++i) {
      std::memcpy(static_cast<void*>(&stored), &data[i * sizeof(T)], sizeof(T));
      rows.data()[i] = static_cast<double>(stored);
    }
  });
  return rows;
}

std::string Stored(const Matrix& matrix, DType dtype) {
  std::string data;
  WithFloatType(dtype, [&]<typename T>(T stored) {
    data.resize(matrix.size() * sizeof(T));
    for (int64_t i = 0; i < matrix.size(); ++i) {
      stored = static_cast<T>(matrix.data()[i]);
      std::memcpy(&data[i * sizeof(T)], &stored, sizeof(T));
    }
  });
  return data;
}

}  // namespace

absl::StatusOr<Matrix> ReadMatrix(const Tensor& tensor) {
  return ReadRows(tensor, 0, tensor.dims[0]);
}

TensorPtr MatrixTensor(const Matrix& matrix, DType dtype, Ints dims) {
  if (dims.empty()) dims = {matrix.rows(), matrix.cols()};
  return std::make_shared<const Tensor>(
      Tensor{dtype, std::move(dims), Bytes(Stored(matrix, dtype))});
}

TensorPtr PlusProduct(const TensorPtr& weight, Matrix left, Matrix right) {
  constexpr uint64_t kBlockSize = uint64_t{1} << 20U;
  const int64_t rows = weight->dims[0];
  const uint64_t row_size = weight->data.size() / rows;
  const int64_t block_rows = static_cast<int64_t>(kBlockSize / row_size) + 1;
  auto block = [weight, rows, block_rows, left = std::move(left),
                right = std::move(right)](uint64_t index) -> absl::StatusOr<std::string> {
    const int64_t first = static_cast<int64_t>(index) * block_rows;
    const int64_t count = std::min(block_rows, rows - first);
    ASSIGN_OR_RETURN(Matrix sum, ReadRows(*weight, first, count));
    sum.noalias() += left.middleRows(first, count) * right;
    return Stored(sum, weight->dtype);
  };
  return std::make_shared<const Tensor>(
      Tensor{weight->dtype, weight->dims,
             Bytes::Generated(weight->data.size(), block_rows * row_size, std::move(block))});
}

}  // namespace onnxgrad
