// Makes a batch that the model would misread end in an error or a loss of NaN, on every runtime.

#ifndef ONNXGRAD_ARTIFACTS_GUARD_LOSS_H_
#define ONNXGRAD_ARTIFACTS_GUARD_LOSS_H_

#include "artifacts/generation.h"

namespace onnxgrad {

absl::Status GuardLoss(Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_GUARD_LOSS_H_
