#include "parameters/uses.h"

#include <algorithm>

namespace onnxgrad {

Uses::Uses(const std::vector<const Node*>& nodes) {
  for (const Node* node : nodes) {
    for (size_t slot = 0; slot < node->inputs.size(); ++slot)
      direct_[node->inputs[slot].def()].push_back({node, slot});
  }
}

std::vector<Use> Uses::Of(Value value) const {
  constexpr size_t kMostSteps = 256;
  std::vector<Use> uses;
  Values pending = {value};
  for (size_t i = 0; i < std::min(pending.size(), kMostSteps); ++i) {
    const auto found = direct_.find(pending[i].def());
    if (found == direct_.end()) continue;
    for (const Use& use : found->second) {
      const std::string& op = use.node->op_type;
      if (use.slot == 0 &&
          IsOneOf(op, {"Identity", "Cast", "CastLike", "Reshape", "Transpose", "Squeeze",
                       "Unsqueeze", "Slice", "Expand", "Tile", "StopGradient"})) {
        pending.push_back(use.node->outputs[0]);
      } else if (!IsOneOf(op, {"Shape", "Size", "CastLike"})) {
        uses.push_back(use);
      }
    }
  }
  return uses;
}

bool IsFirstState(const std::string& op_type, size_t slot) {
  return IsOneOf(op_type, {"LSTM", "GRU", "RNN"}) && (slot == 5 || slot == 6);
}

bool IsLayerWeight(const Use& use) {
  const std::string& op = use.node->op_type;
  return (use.slot > 0 && !IsFirstState(op, use.slot) &&
          IsOneOf(op, {"MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Conv", "FusedConv",
                       "ConvTranspose", "PRelu", "LSTM", "GRU", "RNN"}));
}

const Node* LayerOfBias(const Use& use) {
  const auto is_product = [](const Node* node) {
    return node != nullptr && IsOneOf(node->op_type, {"MatMul", "Gemm", "Conv", "ConvTranspose"});
  };
  if (use.node->Is("Add")) {
    const Node* layer = Producer(use.node->inputs[1 - use.slot]);
    while (layer != nullptr &&
           IsOneOf(layer->op_type, {"Reshape", "Transpose", "Squeeze", "Identity"}))
      layer = Producer(layer->inputs[0]);
    return is_product(layer) ? layer : nullptr;
  }
  const bool normalizes =
      use.node->op_type.ends_with("Normalization") && (use.slot == 1 || use.slot == 2);
  return normalizes || (is_product(use.node) && use.slot == 2) ? use.node : nullptr;
}

}  // namespace onnxgrad
