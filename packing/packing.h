// Makes a transformer compute each distinct token of a padded batch once. Padding is left out, and
// under causal attention a prefix that examples share is computed for the first of them alone. The
// loss and the gradients stay those of the padded batch.

#ifndef ONNXGRAD_PACKING_PACKING_H_
#define ONNXGRAD_PACKING_PACKING_H_

#include <optional>

#include "autograd/rules.h"
#include "ir/model.h"

namespace onnxgrad {

// A key in the metadata of a training model that does so.
inline constexpr char kPacksTokensKey[] = "onnxgrad.packs_tokens";

// Returns the new roots, the first of which is the loss; `sources` are what gets a gradient.
// Nothing unless the model has an attention mask or `is_decoder`, only self-attention lets its
// tokens meet, and the loss shows which tokens it needs.
std::optional<Values> PackTokens(Arena& arena, const Rules& rules, const Ports& inputs,
                                 const Values& constants, const Values& roots,
                                 const Values& sources, bool is_decoder);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PACKING_PACKING_H_
