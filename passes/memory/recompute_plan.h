// Chooses the forward values that a training step with --recompute keeps.

#ifndef ONNXGRAD_PASSES_MEMORY_RECOMPUTE_PLAN_H_
#define ONNXGRAD_PASSES_MEMORY_RECOMPUTE_PLAN_H_

#include <vector>

#include "absl/container/flat_hash_set.h"
#include "ir/graph.h"

namespace onnxgrad {

// The name of a packed row's length starts so. It stands for a batch size times a length.
inline constexpr char kPackedTokens[] = "packed_tokens";

using NodeSet = absl::flat_hash_set<const Node*>;

// What the backward pass computes again, from the fastest to the smallest.
enum class Rebuilt : uint8_t {
  kNothing,
  kCheapNodes,    // What lies between the layers with weights.
  kHalfOfLayers,  // That, and the first half of the layers whole.
  kLayers,        // Whole layers from their inputs, but attention only where that saves much.
  kAttention,     // Whole layers with their attention.
};

// Whether a value is worth the trouble: a float tensor that is computed or fed, and is no scalar.
bool IsActivation(Value value);

// The nodes of `forward` to run again. Each reads an activation, or the result of another of them.
// Both lists are in the order of execution.
NodeSet ChooseRecomputed(const std::vector<const Node*>& forward,
                         const std::vector<const Node*>& backward, Rebuilt rebuilt);

// The nodes that turn large quantized weights into floats.
NodeSet ChooseDequantizations(const std::vector<const Node*>& forward);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_MEMORY_RECOMPUTE_PLAN_H_
