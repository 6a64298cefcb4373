// Turns the finished models into the files of an artifact set, and writes them.

#ifndef ONNXGRAD_ARTIFACTS_FILES_H_
#define ONNXGRAD_ARTIFACTS_FILES_H_

#include "artifacts/generation.h"

namespace onnxgrad {

// Lists the files in the report. A dry run writes nothing.
absl::Status WriteFiles(Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_FILES_H_
