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
        AddQuantizationRules, AddSequenceRules, AddControlFlowRules, AddDiscreteRules}) {
    add(*this);
  }
  for (const auto& [key, apply] : custom.rules()) {
    if (!apply) continue;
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

}  // namespace onnxgrad
