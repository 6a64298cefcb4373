// The algebra of dims beyond the public operators.

#ifndef ONNXGRAD_BASE_DIM_H_
#define ONNXGRAD_BASE_DIM_H_

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "onnxgrad/types.h"

namespace onnxgrad {

// A size that only the runtime knows, but that is equal wherever this dim is copied. It prints as
// "?<id>".
Dim AnonymousDim(int64_t id);

// True if the dim is a constant or depends on named symbols only.
bool IsResolved(const Dim& dim);

// True if the dim is resolved and uses only +, - and *.
bool IsPolynomial(const Dim& dim);

// The same dim, remembered to be the size of a tensor, and so not negative.
Dim AsSize(const Dim& dim);

// True if a <= b whatever the symbols are.
bool AtMost(const Dim& a, const Dim& b);

Dim FloorDiv(const Dim& a, const Dim& b);
Dim CeilDiv(const Dim& a, const Dim& b);
Dim MinDim(const Dim& a, const Dim& b);
Dim MaxDim(const Dim& a, const Dim& b);
Dim Product(std::span<const Dim> dims);

// The size that results where two sizes broadcast against each other without an error.
Dim BroadcastDim(const Dim& a, const Dim& b);

// False if `operand` cannot be a 1 that was stretched to `result`.
bool MayBeStretched(const Dim& operand, const Dim& result);

// (factor * n + offset) // divisor: the length that strides and padding make of a length n.
struct StridedLength {
  int64_t factor = 1;
  int64_t offset = 0;
  int64_t divisor = 1;

  bool keeps_length() const { return factor == 1 && offset == 0 && divisor == 1; }
};

// How `dim` follows from the symbol `length`, if it has that form. A lower bound of 0 is dropped,
// and sizes that broadcast against each other are taken to be equal.
std::optional<StridedLength> AsStridedLength(const Dim& dim, const Dim& length);

// The sizes, if all are constants.
std::optional<Ints> StaticDims(const std::optional<Shape>& shape);

bool SameShape(const std::optional<Shape>& a, const std::optional<Shape>& b);

// True if the ranks or two dims differ for certain.
bool ShapesDiffer(const std::optional<Shape>& a, const std::optional<Shape>& b);

// Reads an expression of numbers, symbols, +, -, *, // and parentheses. `lookup` gives each
// symbol's meaning. Unknown if the text is no such expression.
Dim ParseDim(const std::string& text, const std::function<Dim(const std::string&)>& lookup);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BASE_DIM_H_
