// manifest.json: the report, for programs. docs/artifacts.md describes its fields.

#ifndef ONNXGRAD_ARTIFACTS_MANIFEST_H_
#define ONNXGRAD_ARTIFACTS_MANIFEST_H_

#include <string>
#include <vector>

#include "ir/save.h"
#include "onnxgrad/artifacts.h"
#include "optim/settings.h"

namespace onnxgrad {

inline constexpr int kManifestFormatVersion = 1;

struct ManifestModel {
  const Model* model = nullptr;
  std::string file;
  int ir_version = 0;
};

// `report.files` lists every file but the manifest.
std::string FormatManifest(const Report& report, const Options& options,
                           const OptimizerSettings& optimizer,
                           const std::vector<ManifestModel>& models, const Ports& forward_outputs,
                           const std::string& checkpoint_file);

// Whether the text is a JSON object with fields, but not one of our manifests.
bool IsForeignManifest(const std::string& text);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_MANIFEST_H_
