// Weights and constants, and the small values that inference follows.

#ifndef ONNXGRAD_BASE_TENSOR_H_
#define ONNXGRAD_BASE_TENSOR_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/bytes.h"
#include "onnxgrad/types.h"

namespace onnxgrad {

struct Tensor {
  DType dtype = DType::kUndefined;
  Ints dims;
  Bytes data;  // Dense, row-major and little-endian.
  // For strings and sub-byte floats given element by element: a TensorProto with those fields.
  std::optional<std::string> serialized_elements;
  bool has_data = true;  // False if it lies in an external file that is not at hand.
};
using TensorPtr = std::shared_ptr<const Tensor>;

// One element of a small tensor, as far as it is known. A float that is a whole number, or that
// was cast from a size, has `integer` too.
struct Element {
  Dim integer;
  std::optional<double> real;
};
using Contents = std::vector<Element>;

// An element of a float tensor, rounded as `dtype` stores it.
Element RealElement(double number, DType dtype);

bool IsConstant(const Element& element);

// Nothing if a dim is negative or the count overflows.
std::optional<int64_t> ElementCount(const Ints& dims);
std::optional<uint64_t> ByteSize(DType dtype, const Ints& dims);

// Whether the two functions below can convert the type: floats, integers and bool.
bool IsNumeric(DType dtype);

// `elements` must all be constant.
TensorPtr MakeTensor(DType dtype, Ints dims, const Contents& elements);

// Reads up to `most` leading elements.
absl::StatusOr<Contents> ReadElements(const Tensor& tensor, int64_t most);

Type TypeOf(const Tensor& tensor);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BASE_TENSOR_H_
