// Makes a batch that the model would misread end in an error or a loss of NaN, on every runtime.

#ifndef ONNXGRAD_ARTIFACTS_GUARD_LOSS_H_
#define ONNXGRAD_ARTIFACTS_GUARD_LOSS_H_

#include "artifacts/generation.h"

namespace onnxgrad {

// Checks the values of a batch.
absl::Status GuardLoss(Generation& g);

// Checks what inference takes for granted, and so must come after all simplifying: that labels and
// targets have the sizes which they are declared to share with the inputs, and that the file of
// frozen weights is this set's.
absl::Status GuardFinalLoss(Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_GUARD_LOSS_H_
