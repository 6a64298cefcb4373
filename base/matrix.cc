#include "base/matrix.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "base/dtype.h"
#include "base/status.h"

namespace onnxgrad {
namespace {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

constexpr uint64_t kChunkSize = uint64_t{1} << 20U;

// Calls `visit` with a zero of the C++ type that stores a float type.
void WithFloatType(DType dtype, const auto& visit) {
  if (dtype == DType::kFloat16) visit(Eigen::half{});
  if (dtype == DType::kBfloat16) visit(Eigen::bfloat16{});
  if (dtype == DType::kFloat32) visit(float{});
  if (dtype == DType::kFloat64) visit(double{});
}

absl::StatusOr<Matrix> ReadRows(const Tensor& tensor, int64_t first, int64_t count) {
  const int64_t columns = ColumnCount(tensor);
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

absl::StatusOr<std::string> RoundedTo(DType dtype, const Matrix& matrix) {
  std::string data;
  bool overflows = false;
  WithFloatType(dtype, [&]<typename T>(T stored) {
    data.resize(matrix.size() * sizeof(T));
    for (int64_t i = 0; i < matrix.size(); ++i) {
      stored = static_cast<T>(matrix.data()[i]);
      overflows |= std::isinf(static_cast<double>(stored)) && !std::isinf(matrix.data()[i]);
      std::memcpy(&data[i * sizeof(T)], &stored, sizeof(T));
    }
  });
  if (!overflows) return data;
  return Refusal("a tuned weight is too large for ", dtype, ", so nothing is exported. Go on from ",
                 "an earlier checkpoint, with a lower learning rate.");
}

absl::Status DoNotFit() {
  return BadFile("the adapters do not fit their weight. Generate the artifacts again.");
}

// Serves the transpose from one band of its rows, since each band costs a pass over the matrix.
class Transposer {
 public:
  explicit Transposer(TensorPtr matrix)
      : matrix_(std::move(matrix)),
        width_(BitWidth(matrix_->dtype) / 8),
        rows_(matrix_->dims[0]),
        columns_(matrix_->dims[1]),
        band_columns_(kBandSize / row_size() + 1) {}

  uint64_t row_size() const { return rows_ * width_; }

  absl::StatusOr<std::string> Row(uint64_t column) {
    const uint64_t first = column - column % band_columns_;
    if (first != band_start_) RETURN_IF_ERROR(LoadBand(first));
    return band_.substr((column - first) * row_size(), row_size());
  }

 private:
  static constexpr uint64_t kBandSize = 32 * kChunkSize;

  absl::Status LoadBand(uint64_t first) {
    const uint64_t count = std::min(band_columns_, columns_ - first);
    const uint64_t stride = columns_ * width_;
    const uint64_t chunk_rows = kChunkSize / stride + 1;
    band_start_.reset();
    band_.resize(count * row_size());
    for (uint64_t top = 0; top < rows_; top += chunk_rows) {
      ASSIGN_OR_RETURN(const std::string chunk,
                       matrix_->data.Sub(top * stride, chunk_rows * stride).Read());
      for (uint64_t column = 0; column < count; ++column) {
        for (uint64_t row = 0; row < chunk.size() / stride; ++row) {
          std::memcpy(&band_[column * row_size() + (top + row) * width_],
                      &chunk[row * stride + (first + column) * width_], width_);
        }
      }
    }
    band_start_ = first;
    return absl::OkStatus();
  }

  TensorPtr matrix_;
  uint64_t width_;
  uint64_t rows_;
  uint64_t columns_;
  uint64_t band_columns_;
  std::optional<uint64_t> band_start_;
  std::string band_;
};

}  // namespace

int64_t ColumnCount(const Tensor& tensor) {
  return ElementCount({tensor.dims.begin() + 1, tensor.dims.end()}).value_or(0);
}

TensorPtr BlockMatrix(DType dtype, Ints dims, std::vector<MatrixBlock> blocks) {
  Tensor result{dtype, std::move(dims)};
  auto compute = [result, blocks = std::move(blocks)](uint64_t) -> absl::StatusOr<std::string> {
    Matrix whole = Matrix::Zero(result.dims[0], ColumnCount(result));
    for (const auto& [tensor, row, column, scale, transposed] : blocks) {
      ASSIGN_OR_RETURN(Matrix part, ReadRows(*tensor, 0, tensor->dims[0]));
      if (transposed) part = Matrix(part.transpose());
      if (row < 0 || column < 0 || row > whole.rows() - part.rows() ||
          column > whole.cols() - part.cols())
        return DoNotFit();
      whole.block(row, column, part.rows(), part.cols()) = scale * part;
    }
    return RoundedTo(result.dtype, whole);
  };
  const uint64_t size = ByteSize(dtype, result.dims).value_or(0);
  result.data = Bytes::Generated(size, size, std::move(compute));
  return std::make_shared<const Tensor>(std::move(result));
}

TensorPtr PlusProduct(const TensorPtr& weight, const TensorPtr& left, const TensorPtr& right) {
  if (weight->data.size() == 0) return weight;
  const int64_t rows = weight->dims[0];
  const uint64_t row_size = weight->data.size() / rows;
  const int64_t block_rows = static_cast<int64_t>(kChunkSize / row_size) + 1;
  // Held from the first block to the last, so only one weight's factors are in memory.
  const auto factors = std::make_shared<std::pair<Matrix, Matrix>>();
  auto block = [=](uint64_t index) -> absl::StatusOr<std::string> {
    if (left->dims[0] != rows || ColumnCount(*left) != right->dims[0] ||
        ColumnCount(*right) != ColumnCount(*weight))
      return DoNotFit();
    if (factors->second.size() == 0) {
      ASSIGN_OR_RETURN(factors->first, ReadRows(*left, 0, rows));
      ASSIGN_OR_RETURN(factors->second, ReadRows(*right, 0, right->dims[0]));
    }
    const int64_t first = static_cast<int64_t>(index) * block_rows;
    const int64_t count = std::min(block_rows, rows - first);
    ASSIGN_OR_RETURN(Matrix sum, ReadRows(*weight, first, count));
    sum.noalias() += factors->first.middleRows(first, count) * factors->second;
    if (first + count == rows) *factors = {};
    return RoundedTo(weight->dtype, sum);
  };
  return std::make_shared<const Tensor>(
      Tensor{weight->dtype, weight->dims,
             Bytes::Generated(weight->data.size(), block_rows * row_size, std::move(block))});
}

TensorPtr TransposedTensor(const TensorPtr& matrix) {
  Tensor result{.dtype = matrix->dtype, .dims = {matrix->dims[1], matrix->dims[0]}};
  if (matrix->data.size() > 0) {
    const auto transposer = std::make_shared<Transposer>(matrix);
    result.data = Bytes::Generated(matrix->data.size(), transposer->row_size(),
                                   [transposer](uint64_t row) { return transposer->Row(row); });
  }
  return std::make_shared<const Tensor>(std::move(result));
}

}  // namespace onnxgrad
