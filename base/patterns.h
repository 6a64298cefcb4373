// The names, globs and @FILE lists with which options choose tensors.

#ifndef ONNXGRAD_BASE_PATTERNS_H_
#define ONNXGRAD_BASE_PATTERNS_H_

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/platform.h"

namespace onnxgrad {

// Replaces each "@FILE" with the lines of that file, unless the model has a tensor of that name.
absl::StatusOr<std::vector<std::string>> ReadPatterns(
    const std::vector<std::string>& entries,
    const std::function<bool(const std::string&)>& is_name);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BASE_PATTERNS_H_
