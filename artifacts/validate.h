// The last checks before anything is written.

#ifndef ONNXGRAD_ARTIFACTS_VALIDATE_H_
#define ONNXGRAD_ARTIFACTS_VALIDATE_H_

#include "artifacts/generation.h"

namespace onnxgrad {

// Whether the models hold no internal operator, and all that they read is an input or has data.
absl::Status CheckLowered(ArtifactModels& models);

// Refuses clashing names, and models that do not agree with each other or with the checkpoint.
absl::Status Validate(Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_VALIDATE_H_
