// Turns the finished models into the files of an artifact set, without reading a weight.

#ifndef ONNXGRAD_ARTIFACTS_FILES_H_
#define ONNXGRAD_ARTIFACTS_FILES_H_

#include <vector>

#include "artifacts/output_folder.h"
#include "artifacts/targets.h"
#include "ir/model_file.h"

namespace onnxgrad {

// The manifest comes last. Lists the files in `report`, whose other fields must be filled in.
absl::StatusOr<std::vector<OutputFile>> MakeFiles(ArtifactModels& models,
                                                  const Parameters& parameters,
                                                  const ModelFile& source,
                                                  const SaveOptions& save_options,
                                                  const OptimizerSettings& optimizer,
                                                  const Options& options, Report& report);

// Refuses to replace a manifest.json that is another program's, such as a web app's.
absl::Status CheckManifestIsOurs(const Options& options);

// Warns of files of an earlier set that the new one does not replace.
void WarnOfStaleFiles(const Options& options, Report& report);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_FILES_H_
