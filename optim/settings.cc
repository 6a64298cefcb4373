#include "optim/settings.h"

#include <tuple>
#include <utility>

namespace onnxgrad {

OptimizerSettings SettingsFrom(const Options& options) {
  OptimizerSettings settings{.type = options.optimizer,
                             .mode = options.adamw_mode.value_or(AdamWMode::kOnnxblock),
                             .momentum = options.momentum.value_or(0),
                             .clip_grad_norm = options.clip_grad_norm,
                             .bias_correction = options.bias_correction.value_or(true)};
  const bool as_torch = settings.mode == AdamWMode::kTorch;
  std::tie(settings.beta1, settings.beta2) = options.betas.value_or(std::pair(0.9, 0.999));
  settings.eps = options.eps.value_or(as_torch ? 1e-8 : 1e-6);
  settings.weight_decay = options.weight_decay.value_or(as_torch ? 0.01 : 0);
  return settings;
}

}  // namespace onnxgrad
