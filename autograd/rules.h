// The table of gradient rules.

#ifndef ONNXGRAD_AUTOGRAD_RULES_H_
#define ONNXGRAD_AUTOGRAD_RULES_H_

#include <initializer_list>
#include <map>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "onnxgrad/gradients.h"

namespace onnxgrad {

// A built-in rule may return gradients in a wider float type; the sweep casts them.
struct Rule {
  // The sweep sums each gradient over the axes along which its input was broadcast.
  Rule& Broadcasts() {
    broadcasts = true;
    return AnyRank();
  }

  // Without this, the sweep refuses a node unless the ranks of its values are known.
  Rule& AnyRank() {
    needs_ranks = false;
    return *this;
  }

  Rule& KnownRanks() {
    needs_ranks = true;
    return *this;
  }

  // The other inputs are indices, sizes or settings.
  Rule& Only(std::initializer_list<size_t> inputs) {
    differentiable_inputs = inputs;
    return *this;
  }

  // The first output is a quantized stand-in for real numbers, and carries their gradient as
  // float32. No gradient passes the other outputs.
  Rule& Quantizes() {
    quantizes = true;
    return *this;
  }

  GradientRule apply;                         // Empty if the derivative is zero wherever it exists.
  std::vector<size_t> differentiable_inputs;  // Empty for all.
  bool broadcasts = false;
  bool needs_ranks = true;
  bool quantizes = false;
  bool is_custom = false;
};

class Rules {
 public:
  // The built-in rules, overridden by `custom`.
  explicit Rules(const GradientRegistry& custom = {});

  Rule& Add(const std::string& op_type, GradientRule apply) {
    return Add("", op_type, std::move(apply));
  }
  Rule& Add(const std::string& domain, const std::string& op_type, GradientRule apply);
  void AddWithoutDerivative(std::initializer_list<const char*> op_types);

  // Null if there is none, which is never taken to mean zero.
  const Rule* Find(const std::string& domain, const std::string& op_type) const;
  const Rule* Find(const Node& node) const;

 private:
  std::map<GradientRegistry::Key, Rule> rules_;
  std::map<GradientRegistry::Key, Rule>
      overridden_;  // The built-in rules that custom ones replace.
};

// One per file of autograd/rules.
void AddElementwiseRules(Rules& rules);
void AddActivationRules(Rules& rules);
void AddLinearAlgebraRules(Rules& rules);
void AddReductionRules(Rules& rules);
void AddNormalizationRules(Rules& rules);
void AddLayoutRules(Rules& rules);
void AddIndexingRules(Rules& rules);
void AddWindowRules(Rules& rules);
void AddResamplingRules(Rules& rules);
void AddQuantizationRules(Rules& rules);
void AddSequenceRules(Rules& rules);
void AddControlFlowRules(Rules& rules);
void AddDiscreteRules(Rules& rules);

// Those of autograd/tiling.
void AddTiledAttentionRule(Rules& rules);
void AddTiledLossRules(Rules& rules);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_RULES_H_
