// Finds the files of artifacts that were generated earlier, by onnxgrad or by onnxblock.

#ifndef ONNXGRAD_CHECKPOINT_ARTIFACT_SET_H_
#define ONNXGRAD_CHECKPOINT_ARTIFACT_SET_H_

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "onnxgrad/manifest.h"

namespace onnxgrad {

struct ArtifactSet {
  std::filesystem::path eval_model;
  std::filesystem::path checkpoint;          // Empty if there is none.
  std::vector<std::filesystem::path> files;  // All that may belong to the set.
  std::optional<Manifest> manifest;
};

// `path` is the folder, or the eval model.
absl::StatusOr<ArtifactSet> FindArtifacts(const std::filesystem::path& path,
                                          const std::string& prefix);

}  // namespace onnxgrad

#endif  // ONNXGRAD_CHECKPOINT_ARTIFACT_SET_H_
