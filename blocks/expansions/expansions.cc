#include "blocks/expansions/expansions.h"

#include "blocks/expansions/experts.h"
#include "ir/graph.h"

namespace onnxgrad {

const Expansions& AllExpansions() {
  static const Expansions& all = *[] {
    auto* table = new Expansions;
    for (const auto add :
         {AddBasicExpansions, AddNormExpansions, AddLossExpansions, AddQuantizedExpansions,
          AddScanExpansions, AddRecurrentExpansions, AddSamplingExpansions, AddRegionExpansions,
          AddFusedExpansions, AddFusedAttentionExpansions, AddMlFeatureExpansions,
          AddMlPredictorExpansions, AddKernelExpansions, AddBarrierExpansion,
          AddExpertExpansions}) {
      add(*table);
    }
    return table;
  }();
  return all;
}

Values ExpandAs(const NodeView& n, const std::string& domain, const std::string& op_type,
                Values inputs) {
  if (AnyPoisoned(inputs)) return {n.builder().arena()->Poison()};
  Node other = n.node();
  other.inputs = std::move(inputs);
  return AllExpansions().at({domain, op_type})(NodeView(n.builder().arena(), &other));
}

}  // namespace onnxgrad
