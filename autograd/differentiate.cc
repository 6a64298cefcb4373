#include "autograd/differentiate.h"

#include <algorithm>
#include <map>
#include <set>

#include "autograd/activity.h"
#include "autograd/sweep.h"
#include "base/dtype.h"
#include "blocks/normalize.h"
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
    // Each of the nodes, since any one that is left would lead to this refusal again.
    std::string outputs;
    for (const Node* node : nodes) {
      const bool is_named = node->outputs.size() == 1 && !node->outputs[0].def()->name.empty();
      outputs += Text(" ", QuoteArgument(is_named ? node->outputs[0].def()->name : node->name));
    }
    list +=
        Text("\n- ", name, ", at node ", QuoteAll(names, 3), ": write ", Printable(first.op_type),
             "Grad in the domain ", Quote(first.domain.empty() ? "onnxgrad" : first.domain),
             ", or use `--stop-gradient", outputs, "`");
  }
  return BadRule("no gradient rule for ", Count(missing.size(), "operator"),
                 " between the parameters and the loss:", list,
                 "\nRules come from `--custom-grads`, from onnxgrad.gradient in Python, or from "
                 "Options::gradients in C++. With a stopped gradient, only the parameters after "
                 "the node train.");
}

absl::StatusOr<Values> Differentiate(Arena& arena, const Rules& rules, Value loss,
                                     const Values& sources, Value scale) {
  const Value seed = scale ? ReshapeLike(Cast(scale, loss.dtype()), loss) : FullLike(loss, 1);
  Values gradients = Sweep::Run(arena, rules, {loss}, {seed}, sources);
  RETURN_IF_ERROR(arena.faults().status());
  for (size_t i = 0; i < sources.size(); ++i) {
    if (gradients[i] && !AnyPoisoned({gradients[i]})) continue;
    return absl::InternalError(
        Text("no gradient reached ", Describe(sources[i]), "; please report it"));
  }
  if (!scale) return gradients;
  for (Value& gradient : gradients)
    gradient = Widen(gradient) / Cast(scale, AccumulatorType(gradient.dtype()));
  return gradients;
}

std::vector<std::string> DescribeIdleRules(const Rules& rules, const GradientRegistry& custom,
                                           const Values& roots) {
  std::vector<std::string> warnings;
  if (custom.rules().empty()) return warnings;
  std::set<GradientRegistry::Key> served;
  std::vector<std::string> operators;
  for (const Node* node : AllNodes(roots)) {
    const Rule* rule = rules.Find(*node);
    if (rule != nullptr && rule->is_custom) served.emplace(node->domain, node->op_type);
    if (!node->generated) operators.push_back(OperatorName(*node));
  }
  for (const auto& [key, rule] : custom.rules()) {
    if (!rule || served.contains(key)) continue;
    const std::string name = OperatorName({.domain = key.first, .op_type = key.second});
    warnings.push_back(Text("the custom gradient rule for ", Quote(name),
                            " has no effect: the loss depends on no such node of the model.",
                            DidYouMean(name, operators)));
  }
  return warnings;
}

}  // namespace onnxgrad
