// From a loss to the gradients of its parameters.

#ifndef ONNXGRAD_AUTOGRAD_DIFFERENTIATE_H_
#define ONNXGRAD_AUTOGRAD_DIFFERENTIATE_H_

#include "autograd/rules.h"
#include "ir/graph.h"

namespace onnxgrad {

// Expands the operators that have no rule and lie between `sources` and the loss, which is the
// first of `roots`, until only operators with a rule or without an expansion are left there.
absl::StatusOr<Values> ExpandGradientPath(Arena& arena, const Rules& rules, Values roots,
                                          const Values& sources);

// Names all operators on the gradient path that have no rule, in one refusal.
absl::Status CheckRulesExist(const Rules& rules, Value loss, const Values& sources);

// The gradient of `loss`, which holds one element, for each source. Each must reach the loss.
// The backward pass works on `scale` times the gradients, if that scalar is given. They then come
// out widened, since 16 bits would lose again what the scale has saved.
absl::StatusOr<Values> Differentiate(Arena& arena, const Rules& rules, Value loss,
                                     const Values& sources, Value scale = {});

// A warning for each of the `custom` rules that serves no node on which `roots` depend.
std::vector<std::string> DescribeIdleRules(const Rules& rules, const GradientRegistry& custom,
                                           const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_DIFFERENTIATE_H_
