#include "parameters/tensor_values.h"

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

}  // namespace onnxgrad
