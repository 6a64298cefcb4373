// The two tensors of a language model that outgrow all others, attention's [heads, tokens, tokens]
// and the scores [tokens, vocabulary], computed a few tokens at a time. The model's own nodes run
// on each tile and the usual sweep differentiates them, so the gradients are the same.

#ifndef ONNXGRAD_AUTOGRAD_TILING_TILING_H_
#define ONNXGRAD_AUTOGRAD_TILING_TILING_H_

#include "autograd/rules.h"
#include "ir/graph.h"

namespace onnxgrad {

// Both return the new roots, the first of which is the loss. `sources` are what gets a gradient.
// The nodes that they add use `rules` when they are lowered.

// Attention whose probabilities the backward pass rebuilds. Where the number of tokens is not
// pinned, only if `expects_long_sequences`.
Values TileAttention(Arena& arena, const Rules& rules, const Values& roots, const Values& sources,
                     bool expects_long_sequences);

// The last product and the cross-entropy as one, for the labels that are not ignored. If that
// product's weight trains, each tile gives a gradient of its size, which takes time.
Values TileHead(Arena& arena, const Rules& rules, const Values& roots, const Values& sources,
                bool also_if_trained);

// If the node is such a head, and that input has a row of features for each label: whether the
// label counts. Else nothing.
Value CountsInTiledHead(const Node& node, size_t input);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_TILING_TILING_H_
