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

// The type in which a tensor of T is computed with.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
Eigen::Map<Eigen::ArrayX<T>> ElementsOf(const Buffer& buffer) {
  return {reinterpret_cast<T*>(buffer.data), buffer.count()};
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

TensorData Buffer::view() const {
  const Buffer host = OnHost(*this);
  return {dtype, dims, {host.data, size}, host.owner};
}

Buffer Buffer::Slice(int64_t start, int64_t most) const {
  const size_t element_size = BitWidth(dtype) / 8;
  const int64_t taken = std::min(most, count() - start);
  return {dtype, {taken}, data + (start * element_size), taken * element_size, owner};
}

Buffer OnHost(const Buffer& buffer) {
  if (buffer.device == nullptr) return buffer;
  const auto memory = std::make_shared<std::vector<char>>(buffer.size);
  buffer.device->Read(memory->data());
  return {buffer.dtype, buffer.dims, memory->data(), buffer.size, memory};
}

void Copy(const Buffer& from, const Buffer& to) {
  const Buffer source = OnHost(from);
  if (to.device != nullptr) {
    to.device->Write(source.data);
  } else if (to.size > 0 && to.data != source.data) {
    std::memmove(to.data, source.data, to.size);
  }
}

void Combine(double total_factor, const Buffer& total, double addend_factor, const Buffer& addend,
             const Buffer& result, Remainders& remainders) {
  const Buffer first = OnHost(total);
  const Buffer second = OnHost(addend);
  const Buffer written = OnHost(result);
  VisitFloatType(total.dtype, [&]<typename T>(T) {
    const auto a = static_cast<Wide<T>>(total_factor);
    const auto b = static_cast<Wide<T>>(addend_factor);
    const T* const totals = reinterpret_cast<const T*>(first.data);
    const T* const addends = reinterpret_cast<const T*>(second.data);
    T* const results = reinterpret_cast<T*>(written.data);
    constexpr bool kRounds = !std::is_floating_point_v<T>;
    const size_t count = total.size / sizeof(T);
    if (kRounds) remainders.resize(count);
    for (size_t i = 0; i < count; ++i) {
      Wide<T> exact = a * (static_cast<Wide<T>>(totals[i]) + (kRounds ? remainders[i] : 0));
      if (addends != nullptr) exact += b * static_cast<Wide<T>>(addends[i]);
      results[i] = T(exact);
      if constexpr (kRounds) remainders[i] = exact - static_cast<float>(results[i]);
    }
  });
  Copy(written, result);
}

double JointNorm(const Buffers& buffers) {
  constexpr Eigen::Index kPiece = 1 << 14;  // Keeps the sums in float32 accurate.
  double squares = 0;
  for (const auto& [name, buffer] : buffers) {
    const Buffer host = OnHost(buffer);
    VisitFloatType(host.dtype, [&]<typename T>(T) {
      const auto elements = ElementsOf<T>(host);
      for (Eigen::Index at = 0; at < elements.size(); at += kPiece) {
        const auto piece = elements.segment(at, std::min(kPiece, elements.size() - at));
        squares += piece.template cast<Wide<T>>().square().sum();
      }
    });
  }
  return std::sqrt(squares);
}

bool Fits(const Type& given, const Type& declared) {
  const auto fits = [](const Dim& size, const Dim& dim) {
    return !dim.constant() || dim.constant() == size.constant();
  };
  return given.dtype == declared.dtype &&
         (!declared.shape || std::ranges::equal(*given.shape, *declared.shape, fits));
}

}  // namespace onnxgrad::train
