// The fuzz targets. Each feeds `input` to a part of onnxgrad, which may accept or refuse it, and
// returns an error only for a finding. The C++ tests replay findings/ through the same functions.

#ifndef ONNXGRAD_TESTS_FUZZ_TARGETS_H_
#define ONNXGRAD_TESTS_FUZZ_TARGETS_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace onnxgrad {

absl::Status FuzzModelLoader(const std::string& input);
absl::Status FuzzOrtCheckpoint(const std::string& input);
absl::Status FuzzSafetensors(const std::string& input);

// The input is an ordinary model, whose field `model_version` chooses the options.
absl::Status FuzzPipeline(const std::string& input);

// In tests/train/. The input is a manifest, a checkpoint or a file of examples.
absl::Status FuzzTrainer(const std::string& input);

// A mutated safetensors header seldom keeps its size, so bare JSON gets a size put before it.
inline std::string WithHeaderSize(std::string file) {
  if (const size_t last = file.rfind('}'); file.starts_with("{\"") && last != std::string::npos) {
    const uint64_t size = last + 1;
    file.insert(0, reinterpret_cast<const char*>(&size), sizeof(size));
  }
  return file;
}

}  // namespace onnxgrad

#endif  // ONNXGRAD_TESTS_FUZZ_TARGETS_H_
