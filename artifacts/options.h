// Checks of the options that need no model.

#ifndef ONNXGRAD_ARTIFACTS_OPTIONS_H_
#define ONNXGRAD_ARTIFACTS_OPTIONS_H_

#include <map>
#include <string>

#include "absl/status/status.h"
#include "onnxgrad/artifacts.h"

namespace onnxgrad {

// The newest opset that ONNX Runtime's last training release loads.
inline constexpr int kNewestOrtOpset = 21;

absl::Status CheckOptions(const Options& options);

// The labels that cross-entropy and causal-lm pass over.
Ints IgnoredLabels(const Options& options);

template <typename Choice>
std::string NameOf(const std::map<std::string, Choice>& names, Choice choice) {
  for (const auto& [name, candidate] : names) {
    if (candidate == choice) return name;
  }
  return "";
}

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_OPTIONS_H_
