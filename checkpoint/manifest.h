// Writes manifest.json. onnxgrad/manifest.h reads it.

#ifndef ONNXGRAD_CHECKPOINT_MANIFEST_H_
#define ONNXGRAD_CHECKPOINT_MANIFEST_H_

#include <string>

#include "onnxgrad/manifest.h"

namespace onnxgrad {

std::string FormatManifest(const Manifest& manifest);

// Whether the text is a JSON object with fields, but not one of our manifests.
bool IsForeignManifest(const std::string& text);

}  // namespace onnxgrad

#endif  // ONNXGRAD_CHECKPOINT_MANIFEST_H_
