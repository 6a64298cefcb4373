// The one way in which passes change a graph: by making a changed copy.

#ifndef ONNXGRAD_IR_REWRITE_H_
#define ONNXGRAD_IR_REWRITE_H_

#include <functional>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "ir/graph.h"

namespace onnxgrad {

// A copy of the node in the current scope, with the types and names of its outputs.
const Node& CopyWithInputs(Arena& arena, Node node, Values inputs);

// Visits nodes in order, in subgraphs too. A node is copied only if it must be, and a copy keeps
// the types and names of the original.
class Rewriter {
 public:
  // Gets a node whose inputs are already rewritten, and the original. Returns the values that
  // replace its outputs, or nothing to keep it. The nodes that it adds are not visited.
  using Hook = std::function<std::optional<Values>(const Node& node, const Node& original)>;

  explicit Rewriter(Arena& arena, Hook hook = nullptr) : arena_(arena), hook_(std::move(hook)) {}

  void Substitute(Value from, Value to) { replacements_[from.def()] = to; }

  // What stands for `value` after the rewrite.
  Value Mapped(Value value) const;
  Values Mapped(const Values& values) const;

  // Rewrites what `roots` depend on in the current scope, from the node `first_id` on.
  Values Run(const Values& roots, size_t first_id = 0);

  // Copies the nodes of `graph` into the current scope, and returns its outputs.
  Values Inline(const Graph& graph, const Values& inputs);

  // Opens a copy of `graph` and returns its outputs; the caller may add to it, and closes it.
  Values OpenCopy(const Graph& graph);

  // Rewrites one node, for a caller that has an order of its own.
  void Visit(const Node& original);

 private:
  const Node& Copy(const Node& original);

  Arena& arena_;
  Hook hook_;
  absl::flat_hash_map<const ValueDef*, Value> replacements_;
};

}  // namespace onnxgrad

#endif  // ONNXGRAD_IR_REWRITE_H_
