// The passes for a model of several files.

#ifndef ONNXGRAD_ARTIFACTS_OTHER_FILES_H_
#define ONNXGRAD_ARTIFACTS_OTHER_FILES_H_

#include "artifacts/generation.h"

namespace onnxgrad {

absl::Status OpenOtherFilesOfModel(Generation& g);

// Puts the model that trains in the place of the first file.
absl::Status JoinOtherFiles(Generation& g);

// Refuses now what the export would refuse after the training.
absl::Status CheckOtherFiles(Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_OTHER_FILES_H_
