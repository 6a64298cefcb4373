#include "autograd/differentiate.h"

#include <algorithm>
#include <map>

#include "autograd/activity.h"
#include "autograd/sweep.h"
#include "onnx_io/expand.h"

namespace onnxgrad {

absl::StatusOr<Values> ExpandGradientPath(Arena& arena, const Rules& rules, Values roots,
                                          const Values& sources) {
  // Each round sees more exactly where gradients flow, as expansions nest.
  while (true) {
    const Activity activity(rules, {roots[0]}, sources);
    const auto is_due = [&](const Node& node) {
      return activity.IsActive(node) && rules.Find(node) == nullptr && CanExpand(node);
    };
    if (std::ranges::none_of(activity.nodes(), [&](const Node* node) { return is_due(*node); })) {
      return roots;
    }
    roots = ExpandWhere(arena, roots, is_due);
    RETURN_IF_ERROR(arena.faults().status());
  }
}

absl::Status CheckRulesExist(const Rules& rules, Value loss, const Values& sources) {
  const Activity activity(rules, {loss}, sources);
  std::map<std::string, std::vector<const Node*>> missing;
  for (const Node* node : activity.nodes()) {
    if (rules.Find(*node) == nullptr) missing[OperatorName(*node)].push_back(node);
  }
  if (missing.empty()) return absl::OkStatus();
  std::string list;
  for (const auto& [name, nodes] : missing) {
    std::vector<std::string> names;
    for (const Node* node : nodes) names.push_back(node->name);
    const Node& first = *nodes.front();
    const std::string& output = first.outputs[0].def()->name;
    list +=
        Text("\n- ", name, ", at node ", QuoteAll(names, 3), ": write ", Printable(first.op_type),
             "Grad in the domain ", Quote(first.domain.empty() ? "onnxgrad" : first.domain),
             ", or use --stop-gradient ", Quote(output.empty() ? first.name : output));
  }
  return BadRule("no gradient rule for ", Count(missing.size(), "operator"),
                 " between the parameters and the loss:", list,
                 "\nGive a rule with --custom-grads (or onnxgrad.gradient in Python, "
                 "Options::gradients in C++), stop the gradient there, or leave the parameters "
                 "behind the node --frozen.");
}

absl::StatusOr<Values> Differentiate(Arena& arena, const Rules& rules, Value loss,
                                     const Values& sources) {
  Values gradients = Sweep::Run(arena, rules, {loss}, {FullLike(loss, 1)}, sources);
  RETURN_IF_ERROR(arena.faults().status());
  for (size_t i = 0; i < sources.size(); ++i) {
    if (gradients[i] && !AnyPoisoned({gradients[i]})) continue;
    return absl::InternalError(
        Text("no gradient reached ", Describe(sources[i]), "; please report it"));
  }
  return gradients;
}

}  // namespace onnxgrad
