#include "optim/ort_update.h"

#include "ir/dtype.h"
#include "ir/graph.h"

namespace onnxgrad {

Value OrtUpdate(const OptimizerSettings& settings, const OrtOptimizerInputs& inputs) {
  const Builder builder = inputs.gradients.builder();
  Value gradients = inputs.gradients;
  if (settings.clip_grad_norm) {
    gradients = builder.CustomOp(kMicrosoftDomain, "InplaceClipGradNorm", {gradients},
                                 {{"max_norm", *settings.clip_grad_norm}}, {gradients.type()})[0];
  }
  if (settings.type == OptimizerType::kSgd) {
    // The web runtime refuses this flag unless it is a scalar.
    return builder.CustomOp(kMicrosoftDomain, "SGDOptimizerV2",
                            {inputs.learning_rate, inputs.parameters, gradients}, {},
                            {TensorType(DType::kBool, Shape())})[0];
  }
  const Attributes attributes = {{"alpha", settings.beta1},
                                 {"beta", settings.beta2},
                                 {"epsilon", settings.eps},
                                 {"weight_decay", settings.weight_decay},
                                 {"correct_bias", settings.bias_correction},
                                 {"adam_mode", settings.mode == AdamWMode::kTorch ? 0 : 1}};
  return builder.CustomOp(kMicrosoftDomain, "AdamWOptimizer",
                          {inputs.learning_rate, inputs.step, inputs.parameters, gradients,
                           inputs.first_moments, inputs.second_moments},
                          attributes, {TensorType(DType::kBool, Shape{1})})[0];
}

}  // namespace onnxgrad
