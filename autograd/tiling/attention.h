// The parts of tiled attention, for those who cut the tiles in another way.

#ifndef ONNXGRAD_AUTOGRAD_TILING_ATTENTION_H_
#define ONNXGRAD_AUTOGRAD_TILING_ATTENTION_H_

#include <functional>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "autograd/activity.h"
#include "autograd/tiling/attention_pattern.h"
#include "autograd/tiling/replay.h"
#include "blocks/tiles.h"

namespace onnxgrad {

inline constexpr int64_t kQueriesInTile = 128;

// By the node that gives the attention's output.
using Attentions = absl::flat_hash_map<const Node*, std::shared_ptr<const AttentionPattern>>;

// Those whose scores and probabilities nothing else reads, but for their shape.
Attentions FindTileableAttentions(const Rules& rules, const Activity& activity,
                                  const Values& roots);

// The part of an operand of the masks that belongs to the tile's queries.
Value QueriesOfMask(const Tile& tile, Value mask, const Dim& all_queries);

// What the steps before the softmax make of a score of zero. `replay` has run the masks.
Value BiasOfScores(const AttentionPattern& pattern, Replay replay);

// `replay` has run the masks. `bias`, if it is given, is added to what the softmax gets.
Value MixInTile(const AttentionPattern& pattern, Replay replay, Value queries, Value keys,
                Value values, Value bias = {});

// A node for which nothing but its inputs waits for the backward pass. `backward` gets the inputs,
// the places of those that need a gradient, and the output's gradient.
struct AttentionExpansion {
  std::function<Value(const Values& inputs, const Type& output)> forward;
  std::function<Values(const Values& inputs, const Ints& wanted, Value dy)> backward;
};
Value TiledAttention(const Values& inputs, const Type& output, AttentionExpansion expansion);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_TILING_ATTENTION_H_
