#include "parameters/tensor_values.h"

#include <algorithm>
#include <cstring>

#include "base/dtype.h"
#include "base/status.h"

namespace onnxgrad {
namespace {

constexpr uint64_t kChunkSize = uint64_t{1} << 20U;

bool HaveEqualBytes(const Bytes& a, const Bytes& b) {
  if (a.size() != b.size()) return false;
  // Tensors that differ nearly always do so at the start.
  for (uint64_t at = 0, size = 64; at < a.size(); at += size, size = kChunkSize) {
    const absl::StatusOr<std::string> part = a.Sub(at, size).Read();
    if (!part.ok() || part != b.Sub(at, size).Read()) return false;
  }
  return true;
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

bool AreEqual(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && a.dims == b.dims && a.serialized_elements == b.serialized_elements &&
         HaveEqualBytes(a.data, b.data);
}

bool IsUniform(const Tensor& tensor) {
  const uint64_t width = BitWidth(tensor.dtype) / 8;
  const uint64_t size = tensor.data.size();
  return size <= width ||
         HaveEqualBytes(tensor.data.Sub(0, size - width), tensor.data.Sub(width, size - width));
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
