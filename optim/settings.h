// An optimizer with all its numbers filled in.

#ifndef ONNXGRAD_OPTIM_SETTINGS_H_
#define ONNXGRAD_OPTIM_SETTINGS_H_

#include <optional>

#include "onnxgrad/artifacts.h"

namespace onnxgrad {

struct OptimizerSettings {
  OptimizerType type = OptimizerType::kNone;
  AdamWMode mode = AdamWMode::kOnnxblock;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  double momentum = 0;
  std::optional<double> clip_grad_norm;
  bool bias_correction = true;
};

// Fills in the defaults: those of onnxblock, or of torch.optim.AdamW in that mode.
OptimizerSettings SettingsFrom(const Options& options);

}  // namespace onnxgrad

#endif  // ONNXGRAD_OPTIM_SETTINGS_H_
