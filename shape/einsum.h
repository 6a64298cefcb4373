// Einsum's equations.

#ifndef ONNXGRAD_SHAPE_EINSUM_H_
#define ONNXGRAD_SHAPE_EINSUM_H_

#include <optional>
#include <string>
#include <vector>

#include "onnxgrad/builder.h"

namespace onnxgrad {

// An equation with an explicit output and one letter for every axis, in place of any ellipsis.
struct EinsumEquation {
  std::vector<std::string> inputs;
  std::string output;
  std::string unused_letters;
};

// Nothing, and a recorded fault, if the equation does not fit the inputs, whose ranks are known.
std::optional<EinsumEquation> ParseEinsum(const NodeView& n);

}  // namespace onnxgrad

#endif  // ONNXGRAD_SHAPE_EINSUM_H_
