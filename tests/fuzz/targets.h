// The fuzz targets. Each feeds `input` to a part of onnxgrad, which may accept or refuse it, and
// returns an error only for a finding. The C++ tests replay findings/ through the same functions.

#ifndef ONNXGRAD_TESTS_FUZZ_TARGETS_H_
#define ONNXGRAD_TESTS_FUZZ_TARGETS_H_

#include <string>

#include "absl/status/status.h"

namespace onnxgrad {

absl::Status FuzzModelLoader(const std::string& input);
absl::Status FuzzOrtCheckpoint(const std::string& input);
absl::Status FuzzSafetensors(const std::string& input);

// The input is an ordinary model, whose field `model_version` chooses the options.
absl::Status FuzzPipeline(const std::string& input);

}  // namespace onnxgrad

#endif  // ONNXGRAD_TESTS_FUZZ_TARGETS_H_
