#include "train/buffer.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

#include "base/dtype.h"
#include "base/status.h"

namespace onnxgrad::train {
namespace {

absl::StatusOr<size_t> SizeOf(DType dtype, const Ints& dims) {
  if (!IsNumeric(dtype))
    return BadOption("the element type must be a number or bool, not ", dtype, ".");
  const std::optional<uint64_t> size = ByteSize(dtype, dims);
  if (!size || *size > PTRDIFF_MAX) return BadOption("no tensor can have the dims ", dims, ".");
  return *size;
}

// Replaces each element by `change(element, index)`, with 16-bit floats as float32.
template <typename T>
void ChangeAll(const Buffer& buffer, Remainders& remainders, const auto& change) {
  T* const elements = reinterpret_cast<T*>(buffer.data);
  const size_t count = buffer.size / sizeof(T);
  if constexpr (std::is_floating_point_v<T>) {
    for (size_t i = 0; i < count; ++i) elements[i] = change(elements[i], i);
  } else {
    remainders.resize(count);
    for (size_t i = 0; i < count; ++i) {
      const float exact = change(static_cast<float>(elements[i]) + remainders[i], i);
      elements[i] = T(exact);
      remainders[i] = exact - static_cast<float>(elements[i]);
    }
  }
}

void VisitFloatType(DType dtype, const auto& visit) {
  if (dtype == DType::kFloat32) visit(float{});
  if (dtype == DType::kFloat64) visit(double{});
  if (dtype == DType::kFloat16) visit(Eigen::half{});
  if (dtype == DType::kBfloat16) visit(Eigen::bfloat16{});
}

}  // namespace

absl::StatusOr<Buffer> Borrow(DType dtype, Ints dims, void* data) {
  ASSIGN_OR_RETURN(const size_t size, SizeOf(dtype, dims));
  if (data == nullptr && size > 0) return BadOption("the tensor's data is NULL.");
  return Buffer{dtype, std::move(dims), static_cast<char*>(data), size};
}

absl::StatusOr<Buffer> Zeros(DType dtype, Ints dims) {
  constexpr size_t kCacheLine = 64;
  ASSIGN_OR_RETURN(const size_t size, SizeOf(dtype, dims));
  size_t room = size + kCacheLine;
  std::shared_ptr<void> owner(std::calloc(room, 1), std::free);
  void* start = owner.get();
  if (start == nullptr) return OverLimit("out of memory for a tensor of ", ByteCount(size), ".");
  std::align(kCacheLine, size, start, room);
  return Buffer{dtype, std::move(dims), static_cast<char*>(start), size, std::move(owner)};
}

absl::StatusOr<Buffer> ReadIntoBuffer(const Tensor& tensor) {
  constexpr size_t kChunk = size_t{1} << 20U;  // So that no weight is in memory twice.
  ASSIGN_OR_RETURN(Buffer buffer, Zeros(tensor.dtype, tensor.dims));
  for (size_t at = 0; at < buffer.size; at += kChunk) {
    ASSIGN_OR_RETURN(const std::string chunk, tensor.data.Sub(at, kChunk).Read());
    chunk.copy(buffer.data + at, buffer.size - at);
  }
  return buffer;
}

void Copy(const Buffer& from, const Buffer& to) {
  if (to.size > 0) std::memmove(to.data, from.data, to.size);
}

void Add(const Buffer& addend, const Buffer& total, Remainders& remainders) {
  VisitFloatType(total.dtype, [&]<typename T>(T) {
    const T* const addends = reinterpret_cast<const T*>(addend.data);
    ChangeAll<T>(total, remainders,
                 [addends]<typename Wide>(Wide x, size_t i) { return x + Wide(addends[i]); });
  });
}

void Scale(double factor, const Buffer& total, Remainders& remainders) {
  VisitFloatType(total.dtype, [&]<typename T>(T) {
    ChangeAll<T>(total, remainders,
                 [factor]<typename Wide>(Wide x, size_t) { return x * Wide(factor); });
  });
}

bool HasFiniteNorm(const Buffer& buffer) {
  bool is_finite = true;
  VisitFloatType(buffer.dtype, [&]<typename T>(T) {
    using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
    const Eigen::Map<const Eigen::VectorX<T>> elements(reinterpret_cast<const T*>(buffer.data),
                                                       buffer.count());
    is_finite = std::isfinite(elements.template cast<Wide>().squaredNorm());
  });
  return is_finite;
}

bool Fits(const Type& given, const Type& declared) {
  const auto fits = [](const Dim& size, const Dim& dim) {
    return !dim.constant() || dim.constant() == size.constant();
  };
  return given.dtype == declared.dtype &&
         (!declared.shape || std::ranges::equal(*given.shape, *declared.shape, fits));
}

}  // namespace onnxgrad::train
