// Attention within a row of packed tokens. A tile of queries gets only the keys that it may see,
// and the model's own biases for them.

#ifndef ONNXGRAD_PACKING_ATTENTION_H_
#define ONNXGRAD_PACKING_ATTENTION_H_

#include <memory>

#include "autograd/rules.h"
#include "packing/layout.h"

namespace onnxgrad {

// Whether the attention is between the tokens of each example of the grid.
bool IsSelfAttention(const TokenGrid& grid, const AttentionPattern& pattern);

// `inputs` are the pattern's, with the queries, keys and values packed.
Value PackedAttention(const Rules& rules, const std::shared_ptr<const AttentionPattern>& pattern,
                      Values inputs, const Layout& layout, const KeyRange& keys,
                      const Type& output);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PACKING_ATTENTION_H_
