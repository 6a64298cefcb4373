// Finds attention, however it is spelled: a product, elementwise steps around one softmax over the
// last axis, and a second product.

#ifndef ONNXGRAD_AUTOGRAD_TILING_ATTENTION_PATTERN_H_
#define ONNXGRAD_AUTOGRAD_TILING_ATTENTION_PATTERN_H_

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace onnxgrad {

struct AttentionPattern {
  // The places among `inputs`. The keys are transposed.
  static constexpr size_t kQueries = 0;
  static constexpr size_t kKeys = 1;
  static constexpr size_t kValues = 2;

  Values inputs;                   // After those three, what the masks and steps read.
  std::vector<const Node*> masks;  // They compute what has both a query and a key axis, in order.
  Value scores;                    // The first product.
  std::vector<const Node*> steps;  // From the scores to the probabilities.
  size_t softmax = 0;              // Its place among the steps.
  bool is_grouped = false;         // Whether the products are GroupedMatMul.
  std::vector<const Node*> nodes;  // Of the products and the steps.
};

// The attention whose second product is `output`, if there is one.
std::optional<AttentionPattern> FindAttention(Value output);

// Whether `x` may have more than one element along that axis, which counts from the end.
bool Spans(Value x, int64_t axis);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_TILING_ATTENTION_PATTERN_H_
