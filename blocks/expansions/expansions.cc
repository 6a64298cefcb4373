#include "blocks/expansions/expansions.h"

namespace onnxgrad {

const Expansions& AllExpansions() {
  static const Expansions& all = *[] {
    auto* table = new Expansions;
    for (const auto add : {AddBasicExpansions, AddNormExpansions, AddLossExpansions,
                           AddQuantizedExpansions, AddScanExpansions, AddRecurrentExpansions,
                           AddSamplingExpansions, AddRegionExpansions, AddFusedExpansions,
                           AddFusedAttentionExpansions, AddKernelExpansions, AddBarrierExpansion}) {
      add(*table);
    }
    return table;
  }();
  return all;
}

}  // namespace onnxgrad
