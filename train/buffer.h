// Tensors in main memory, which keep their address from step to step.

#ifndef ONNXGRAD_TRAIN_BUFFER_H_
#define ONNXGRAD_TRAIN_BUFFER_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "base/tensor.h"
#include "onnxgrad/checkpoint.h"

namespace onnxgrad::train {

// Copies share the memory.
struct Buffer {
  DType dtype = DType::kUndefined;
  Ints dims;
  char* data = nullptr;
  size_t size = 0;              // In bytes.
  std::shared_ptr<void> owner;  // Null if the memory is borrowed.

  int64_t count() const { return *ElementCount(dims); }
  Type type() const { return TypeOf(Tensor{dtype, dims}); }
  TensorData view() const { return {dtype, dims, {data, size}}; }

  // The one element of a scalar.
  template <typename T>
  T& As() const {
    return *reinterpret_cast<T*>(data);
  }
};

// Refuses what is no dense tensor of numbers.
absl::StatusOr<Buffer> Borrow(DType dtype, Ints dims, void* data);

// Large ones take no memory until they are written.
absl::StatusOr<Buffer> Zeros(DType dtype, Ints dims);

absl::StatusOr<Buffer> ReadIntoBuffer(const Tensor& tensor);

// This and Add take buffers of one size and type.
void Copy(const Buffer& from, const Buffer& to);

// What rounding has cut off each element of a 16-bit total. Without it, a sum stalls after some
// steps. Empty stands for zeros.
using Remainders = std::vector<float>;
void Add(const Buffer& addend, const Buffer& total, Remainders& remainders);
void Scale(double factor, const Buffer& total, Remainders& remainders);

// False if an element is NaN or infinite, or so large that an optimizer's square of it would be.
bool HasFiniteNorm(const Buffer& buffer);

// Whether a tensor of the type `given`, whose dims are numbers, is one of the type `declared`.
bool Fits(const Type& given, const Type& declared);

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_BUFFER_H_
