// Writes manifest.json. onnxgrad/manifest.h reads it.

#ifndef ONNXGRAD_CHECKPOINT_MANIFEST_H_
#define ONNXGRAD_CHECKPOINT_MANIFEST_H_

#include <string>

#include "onnxgrad/manifest.h"

namespace onnxgrad {

std::string FormatManifest(const Manifest& manifest);

// `label` is what messages call the text.
absl::StatusOr<Manifest> ParseManifest(const std::string& text, const std::string& label);

// A JSON list, as the manifest has for its parameters.
std::string FormatEntries(const std::vector<Report::Entry>& entries);

// Whether the text is a JSON object with fields, but not one of our manifests.
bool IsForeignManifest(const std::string& text);

}  // namespace onnxgrad

#endif  // ONNXGRAD_CHECKPOINT_MANIFEST_H_
