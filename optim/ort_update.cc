#include "optim/ort_update.h"

#include "ir/dtype.h"
#include "ir/graph.h"
#include "onnxgrad/blocks.h"

namespace onnxgrad {

Value ClipGradNorm(Value gradients, double max_norm) {
  return gradients.builder().CustomOp(kMicrosoftDomain, "InplaceClipGradNorm", {gradients},
                                      {{"max_norm", max_norm}}, {gradients.type()})[0];
}

Value SgdOptimizer(Value learning_rate, Value parameters, Value gradients) {
  // The web runtime refuses this flag unless it is a scalar.
  return gradients.builder().CustomOp(kMicrosoftDomain, "SGDOptimizerV2",
                                      {learning_rate, parameters, gradients}, {},
                                      {TensorType(DType::kBool, Shape())})[0];
}

Value AdamWOptimizer(Value learning_rate, Value step, Value parameters, Value gradients,
                     Value first_moments, Value second_moments, const AdamWOptions& options) {
  const Attributes attributes = {{"alpha", options.betas.first},
                                 {"beta", options.betas.second},
                                 {"epsilon", options.eps},
                                 {"weight_decay", options.weight_decay},
                                 {"correct_bias", options.bias_correction},
                                 {"adam_mode", options.mode == AdamWMode::kTorch ? 0 : 1}};
  return gradients.builder().CustomOp(
      kMicrosoftDomain, "AdamWOptimizer",
      {learning_rate, step, parameters, gradients, first_moments, second_moments}, attributes,
      {TensorType(DType::kBool, Shape{1})})[0];
}

Value OrtUpdate(const OptimizerSettings& settings, const OrtOptimizerInputs& inputs) {
  const Value gradients = settings.clip_grad_norm
                              ? ClipGradNorm(inputs.gradients, *settings.clip_grad_norm)
                              : inputs.gradients;
  if (settings.type == OptimizerType::kSgd)
    return SgdOptimizer(inputs.learning_rate, inputs.parameters, gradients);
  return AdamWOptimizer(inputs.learning_rate, inputs.step, inputs.parameters, gradients,
                        inputs.first_moments, inputs.second_moments,
                        {.betas = {settings.beta1, settings.beta2},
                         .eps = settings.eps,
                         .weight_decay = settings.weight_decay,
                         .bias_correction = settings.bias_correction,
                         .mode = settings.mode});
}

}  // namespace onnxgrad
