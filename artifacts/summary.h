// Describes what was generated, for the report and the manifest.

#ifndef ONNXGRAD_ARTIFACTS_SUMMARY_H_
#define ONNXGRAD_ARTIFACTS_SUMMARY_H_

#include "artifacts/generation.h"

namespace onnxgrad {

// Fills in both, but for the files.
absl::Status Summarize(Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_SUMMARY_H_
