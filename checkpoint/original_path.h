// How a manifest tells where the original model lies. A set is shipped whole, so the path must not
// name its author's folders: each is given as "*" and a short checksum of its name.

#ifndef ONNXGRAD_CHECKPOINT_ORIGINAL_PATH_H_
#define ONNXGRAD_CHECKPOINT_ORIGINAL_PATH_H_

#include <filesystem>
#include <string>
#include <vector>

#include "onnxgrad/manifest.h"

namespace onnxgrad {

// From the set's `folder` to `model`. A link keeps its own name, since the model's data files lie
// beside the link.
std::string PathToOriginal(const std::filesystem::path& folder, const std::filesystem::path& model);

// The existing files that the manifest's path fits. Only a fingerprint tells which is the original.
std::vector<std::filesystem::path> PlacesOfOriginal(const std::filesystem::path& folder,
                                                    const Manifest& manifest);

}  // namespace onnxgrad

#endif  // ONNXGRAD_CHECKPOINT_ORIGINAL_PATH_H_
