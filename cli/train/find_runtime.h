// Finds the installed onnxruntime.

#ifndef ONNXGRAD_CLI_TRAIN_FIND_RUNTIME_H_
#define ONNXGRAD_CLI_TRAIN_FIND_RUNTIME_H_

#include <string>

#include "absl/status/statusor.h"

namespace onnxgrad::cli {

// A name for OnnxgradLoadRuntime: of the wheel in this program's Python environment, or in one on
// PATH, or else the system's library.
absl::StatusOr<std::string> FindRuntime();

}  // namespace onnxgrad::cli

#endif  // ONNXGRAD_CLI_TRAIN_FIND_RUNTIME_H_
