// Finds the files of artifacts that were generated earlier, by onnxgrad or by onnxblock.

#ifndef ONNXGRAD_ARTIFACTS_ARTIFACT_SET_H_
#define ONNXGRAD_ARTIFACTS_ARTIFACT_SET_H_

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxgrad/types.h"

namespace onnxgrad {

struct ArtifactSet {
  struct Output {
    std::string name;
    std::vector<std::string> dim_names;  // Empty where a dim has none.
  };

  std::filesystem::path eval_model;
  std::filesystem::path checkpoint;          // Empty if there is none.
  std::vector<std::filesystem::path> files;  // All that belong to the set.

  // Only a manifest tells these.
  std::vector<std::string> forward_inputs;
  std::vector<Output> forward_outputs;
  std::vector<std::string> stored;  // The eval model's inputs that a checkpoint supplies.
};

// `path` is the folder, or the eval model.
absl::StatusOr<ArtifactSet> FindArtifacts(const std::filesystem::path& path,
                                          const std::string& prefix);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_ARTIFACT_SET_H_
