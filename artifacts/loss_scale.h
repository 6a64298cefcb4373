// Small gradients round to zero in float16. So the backward pass works on a multiple of the loss,
// and its results are divided again in float32.

#ifndef ONNXGRAD_ARTIFACTS_LOSS_SCALE_H_
#define ONNXGRAD_ARTIFACTS_LOSS_SCALE_H_

#include "artifacts/generation.h"

namespace onnxgrad {

// The factor for the training graph's loss, or nothing if it needs none. Makes the optimizer skip
// the steps that overflow and, on target `standard`, adapt the factor.
absl::StatusOr<Value> ChooseLossScale(Generation& g);

// Makes the optimizer keep the state from which the training graph takes its factor.
void AdaptLossScale(Optimizer& optimizer);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_LOSS_SCALE_H_
