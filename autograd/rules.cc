#include "autograd/rules.h"

#include "ir/schema.h"

namespace onnxgrad {

void GradientRegistry::Add(const std::string& domain, const std::string& op_type,
                           GradientRule rule) {
  rules_[{CanonicalDomain(domain), op_type}] = std::move(rule);
}

Rules::Rules(const GradientRegistry& custom) {
  for (const auto add :
       {AddElementwiseRules, AddActivationRules, AddLinearAlgebraRules, AddReductionRules,
        AddNormalizationRules, AddLayoutRules, AddIndexingRules, AddWindowRules, AddResamplingRules,
        AddQuantizationRules, AddSequenceRules, AddControlFlowRules, AddDiscreteRules,
        AddTiledAttentionRule, AddTiledLossRules}) {
    add(*this);
  }
  for (const auto& [key, apply] : custom.rules()) {
    if (!apply) continue;
    if (const Rule* built_in = Find(key.first, key.second)) overridden_[key] = *built_in;
    // Which inputs and outputs carry a gradient is a fact about the operator, so that is kept.
    Rule& rule = Add(key.first, key.second, apply).AnyRank();
    rule.broadcasts = false;
    rule.is_custom = true;
  }
}

Rule& Rules::Add(const std::string& domain, const std::string& op_type, GradientRule apply) {
  Rule& rule = rules_[{domain, op_type}];
  rule.apply = std::move(apply);
  return rule;
}

void Rules::AddWithoutDerivative(std::initializer_list<const char*> op_types) {
  for (const char* op_type : op_types) Add(op_type, nullptr);
}

const Rule* Rules::Find(const std::string& domain, const std::string& op_type) const {
  const auto found = rules_.find({domain, op_type});
  return found == rules_.end() ? nullptr : &found->second;
}

const Rule* Rules::Find(const Node& node) const {
  const Rule* rule = Find(node.domain, node.op_type);
  if (rule == nullptr || !rule->is_custom || !node.generated) return rule;
  // An override is meant for the user's nodes, not for those within an expansion or a built-in
  // loss. No built-in loss rounds, so there a flat operator is the user's own.
  const auto found = overridden_.find({node.domain, node.op_type});
  const bool is_users = found == overridden_.end() || (!found->second.apply && node.name == "loss");
  return is_users ? rule : &found->second;
}

}  // namespace onnxgrad
