// Follows the examples of a batch through a graph, to show that none depends on another.

#ifndef ONNXGRAD_PASSES_FREE_BATCH_EXAMPLES_H_
#define ONNXGRAD_PASSES_FREE_BATCH_EXAMPLES_H_

#include "ir/graph.h"

namespace onnxgrad {

// Where a tensor has its examples: along `axis`, each with `run` neighbouring positions.
struct Examples {
  int64_t axis = 0;
  Dim run = 1;  // Unknown if all examples are equal.
};

class ExampleTracker {
 public:
  explicit ExampleTracker(Dim batch) : batch_(std::move(batch)) {}

  void AddInput(Value input) { examples_[input.def()] = {}; }

  // Nodes must come after those that they depend on.
  void Visit(const Node& node);

  // Null if the tensor does not have one part for each example.
  const Examples* Find(Value value) const;

  // The first node on the way to `value` that mixes examples or counts them, or may do so.
  const Node* Culprit(Value value) const;

  // Whether the elements are sizes that grow with the batch.
  bool Counts(Value value) const { return value && counts_.contains(value.def()); }

  bool Grows(const Dim& dim) const;

 private:
  std::optional<int64_t> BatchAxis(Value value) const;
  std::optional<Examples> Follow(const Node& node, Value output) const;

  Dim batch_;
  absl::flat_hash_map<const ValueDef*, Examples> examples_;
  absl::flat_hash_map<const ValueDef*, const Node*> culprits_;
  ValueSet counts_;
};

// Whether the node treats the positions along `axis` of its operand apart, and in order, provided
// that the axis keeps its size.
bool KeepsApart(const Node& node, size_t operand, int64_t axis);

// The elements of a small tensor of integers, if they are known.
std::optional<Shape> SizesIn(Value value);

// The number of elements in one step along `axis`.
Dim StrideOf(const Shape& shape, int64_t axis);

// Whether `dim` is a multiple of `divisor`, whatever the symbols are.
bool IsMultiple(const Dim& dim, const Dim& divisor);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_FREE_BATCH_EXAMPLES_H_
