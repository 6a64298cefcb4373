#include "optim/kind.h"

#include "base/dtype.h"
#include "ir/graph.h"

namespace onnxgrad {

const std::map<std::string, OptimizerType>& OptimizerNames() {
  static const auto& names = *[] {
    auto* all = new std::map<std::string, OptimizerType>{{"none", OptimizerType::kNone}};
    for (const OptimizerKind& kind : AllOptimizerKinds()) all->emplace(kind.name, kind.type);
    return all;
  }();
  return names;
}

absl::StatusOr<std::optional<Optimizer>> MakeOptimizer(const Options& options) {
  std::optional<Optimizer> optimizer;
  if (options.update_rule) {
    if (!options.update_rule->update) return BadOption("the update rule has no function `update`.");
    optimizer = {*options.update_rule, {{"type", "custom"}}};
  }
  for (const OptimizerKind& kind : AllOptimizerKinds()) {
    if (optimizer || kind.type != options.optimizer) continue;
    ASSIGN_OR_RETURN(optimizer, kind.make(options));
    optimizer->settings["type"] = kind.name;
  }
  if (!optimizer) return optimizer;
  if (options.target == Target::kOrt && !optimizer->ort_node) {
    return Refusal("ONNX Runtime's training API has only AdamW and SGD. Use --target standard.");
  }
  optimizer->clip_grad_norm = options.clip_grad_norm;
  optimizer->settings["clip_grad_norm"] =
      options.clip_grad_norm ? Setting(*options.clip_grad_norm) : Setting();
  return optimizer;
}

std::vector<PortInfo> OrtOptimizerInputs(size_t moments) {
  const Type tensors = {.dtype = DType::kFloat32, .is_sequence = true};
  std::vector<PortInfo> inputs = {
      {"learning_rate", TensorType(DType::kFloat32, Shape{1}), Role::kLearningRate},
      {"step", TensorType(DType::kInt64, Shape{1}), Role::kStep},
      {"params", tensors, Role::kParameter},
      {"gradients", tensors, Role::kGradient},
      {"first_order_moments", tensors, Role::kOptimizerState},
      {"second_order_moments", tensors, Role::kOptimizerState}};
  inputs.resize(std::min(inputs.size(), kOrtFirstMoments + moments));
  return inputs;
}

Value ClipGradNorm(Value gradients, double max_norm) {
  return gradients.builder().CustomOp(kMicrosoftDomain, "InplaceClipGradNorm", {gradients},
                                      {{"max_norm", max_norm}}, {gradients.type()})[0];
}

}  // namespace onnxgrad
