// The passes that lead from the user's files to the model with its loss.

#ifndef ONNXGRAD_ARTIFACTS_FORWARD_H_
#define ONNXGRAD_ARTIFACTS_FORWARD_H_

#include "artifacts/generation.h"

namespace onnxgrad {

absl::Status LoadRules(Generation& g);
absl::Status ReadModel(Generation& g);
absl::Status AddLoss(Generation& g);

// Refuses a --dim that neither the model nor the loss has.
absl::Status CheckPinnedDims(Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_FORWARD_H_
