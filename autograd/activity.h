// Which values lie on a gradient path: they depend differentiably on a source, and an output
// depends differentiably on them. An operator without a rule is assumed to pass a gradient.

#ifndef ONNXGRAD_AUTOGRAD_ACTIVITY_H_
#define ONNXGRAD_AUTOGRAD_ACTIVITY_H_

#include <functional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "autograd/rules.h"
#include "ir/graph.h"

namespace onnxgrad {

class Activity {
 public:
  // Looks at the nodes of `scope` and of the subgraphs within it, from the node `first_id` on. No
  // path leads through a source, or through a node that `blocks` names.
  Activity(const Rules& rules, const Values& outputs, const Values& sources,
           const Graph* scope = nullptr, const std::function<bool(const Node&)>& blocks = nullptr,
           size_t first_id = 0);

  bool IsActive(Value value) const { return active_.contains(value.def()); }
  bool IsActive(const Node& node) const { return active_nodes_.contains(&node); }

  // The active nodes, in the order of AllNodes.
  const std::vector<const Node*>& nodes() const { return nodes_; }

 private:
  ValueSet active_;
  absl::flat_hash_set<const Node*> active_nodes_;
  std::vector<const Node*> nodes_;
};

// Whether a gradient can pass to that input of an operator with this rule, which may be null.
bool IsDifferentiableInput(const Rule* rule, size_t index);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_ACTIVITY_H_
