// --new-head: a fresh linear layer, whose scores are the model's only output.

#ifndef ONNXGRAD_ARTIFACTS_NEW_HEAD_H_
#define ONNXGRAD_ARTIFACTS_NEW_HEAD_H_

#include "artifacts/generation.h"
#include "loss/head_layer.h"

namespace onnxgrad {

// The pass. It describes the head in the manifest, for the export.
absl::Status AddNewHead(Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_NEW_HEAD_H_
