// Facts about element types.

#ifndef ONNXGRAD_BASE_DTYPE_H_
#define ONNXGRAD_BASE_DTYPE_H_

#include <optional>
#include <utility>

#include "onnxgrad/types.h"

namespace onnxgrad {

// The reverse of ToString; kUndefined for a name that is not known.
DType DTypeNamed(const std::string& name);

// Zero for strings and for types that this version does not know.
int BitWidth(DType dtype);

// True for the integers of 8 to 64 bits.
bool IsInteger(DType dtype);

// The first IR version that has the type.
int FirstIrVersion(DType dtype);

// The smallest and largest value of a type that QuantizeLinear can produce.
std::optional<std::pair<double, double>> QuantizedRange(DType dtype);

// The type in which sums of `dtype` are taken: float32 for the 16-bit floats.
DType AccumulatorType(DType dtype);

inline Type TensorType(DType dtype, std::optional<Shape> shape) {
  return {.dtype = dtype, .shape = std::move(shape)};
}

// The type of one element of a sequence, or of the content of an optional.
inline Type ElementType(const Type& type) { return TensorType(type.dtype, type.shape); }

inline bool IsTensor(const Type& type) {
  return !type.is_sequence && !type.is_optional && type.other.empty();
}

inline bool IsTyped(const Type& type) {
  return type.dtype != DType::kUndefined || !type.other.empty();
}

// What holds for a value that has either type.
Type EitherType(const Type& a, const Type& b);

// What holds for a value that has both types; where they say different things, `a` counts.
Type BothTypes(const Type& a, const Type& b);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BASE_DTYPE_H_
