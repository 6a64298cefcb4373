// The reverse sweep. It owns accumulation, absent gradients, unbroadcasting and the checks of what
// rules return.

#ifndef ONNXGRAD_AUTOGRAD_SWEEP_H_
#define ONNXGRAD_AUTOGRAD_SWEEP_H_

#include "absl/container/flat_hash_map.h"
#include "autograd/activity.h"
#include "autograd/masking.h"
#include "autograd/rules.h"
#include "ir/graph.h"

namespace onnxgrad {

class Sweep {
 public:
  // Adds, to the current scope, the gradient of each of `sources`, given the `seeds` of `outputs`.
  // A seed may be empty, and so is the gradient of a source that reaches no output. Nodes before
  // `first_id` are not looked at.
  static Values Run(Arena& arena, const Rules& rules, const Values& outputs, const Values& seeds,
                    const Values& sources, size_t first_id = 0);

  // For the rules of control flow, which differentiate subgraphs and what those capture.
  const Rules& rules() const { return rules_; }
  bool IsActive(Value value) const { return activity_.IsActive(value); }
  void Accumulate(Value primal, Value gradient);

  // False if no operator with a pole, and no custom rule, lies between `primal` and the loss.
  bool MayBeInfinite(Value primal) const {
    return arena_.scope() != nullptr || past_pole_.contains(primal.def());
  }

 private:
  Sweep(Arena& arena, const Rules& rules, const Activity& activity)
      : arena_(arena), rules_(rules), activity_(activity) {}

  Value GradientOf(Value primal) const;
  void Visit(const Node& node, const Rule& rule);
  void Receive(const Rule& rule, const Node& node, size_t index, Value gradient);

  Arena& arena_;
  const Rules& rules_;
  const Activity& activity_;
  absl::flat_hash_map<const ValueDef*, Value> gradients_;
  ValueSet past_pole_;
  Masking masking_;
};

// The gradient of the node's output where `passes` holds, and zero elsewhere. Selecting is four
// times slower than multiplying, so it is kept for gradients that may be infinite or NaN.
Value GradientWhere(const Backward& n, Value passes);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_SWEEP_H_
