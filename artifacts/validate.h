// The last checks before anything is written.

#ifndef ONNXGRAD_ARTIFACTS_VALIDATE_H_
#define ONNXGRAD_ARTIFACTS_VALIDATE_H_

#include <string>
#include <vector>

#include "artifacts/targets.h"

namespace onnxgrad {

// Refuses clashing names, and models that do not agree with each other or with the checkpoint.
absl::Status Validate(ArtifactModels& models, const Parameters& parameters);

// For target `standard`, which promises ai.onnx operators only.
void WarnOfUnknownOperators(const Model& model, std::vector<std::string>& warnings);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_VALIDATE_H_
