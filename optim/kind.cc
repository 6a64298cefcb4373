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
    Options undecayed = options;
    undecayed.weight_decay = 0;
    ASSIGN_OR_RETURN(const Optimizer twin, kind.make(undecayed));
    optimizer->undecayed_rule = twin.rule;
  }
  if (!optimizer) return optimizer;
  if (options.target == Target::kOrt && !optimizer->ort_node) {
    return Refusal("ONNX Runtime's training API has only AdamW and SGD. Use `--target standard`.");
  }
  optimizer->clip_grad_norm = options.clip_grad_norm;
  optimizer->settings["clip_grad_norm"] =
      options.clip_grad_norm ? Setting(*options.clip_grad_norm) : Setting();
  optimizer->skips_nonfinite = options.skip_nonfinite;
  if (options.skip_nonfinite) optimizer->settings["skip_nonfinite"] = true;
  return optimizer;
}

absl::StatusOr<Options> OptionsFor(const Settings& settings) {
  const auto get = [&settings]<typename T>(const char* name, T) {
    const T* found = settings.contains(name) ? std::get_if<T>(&settings.at(name)) : nullptr;
    return found != nullptr ? std::optional(*found) : std::nullopt;
  };
  const auto type = OptimizerNames().find(get("type", std::string()).value_or(""));
  if (type == OptimizerNames().end()) {
    return Refusal("the set has an optimizer of its own, which cannot be rewritten. Generate the ",
                   "artifacts again from the forward model, and load this checkpoint.");
  }
  Options options{.optimizer = type->second,
                  .eps = get("eps", 0.0),
                  .weight_decay = get("weight_decay", 0.0),
                  .momentum = get("momentum", 0.0),
                  .clip_grad_norm = get("clip_grad_norm", 0.0),
                  .bias_correction = get("bias_correction", true),
                  .skip_nonfinite = get("skip_nonfinite", true).value_or(false),
                  // SGD's decay was coupled in every set that does not tell.
                  .coupled_decay = get("coupled_decay", true).value_or(true)};
  if (get("mode", std::string()) == "torch") options.adamw_mode = AdamWMode::kTorch;
  if (const auto betas = get("betas", std::vector<double>()); betas && betas->size() == 2)
    options.betas = {betas->front(), betas->back()};
  return options;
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
