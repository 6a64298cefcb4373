// How artifacts know the model that they were made from.

#ifndef ONNXGRAD_ARTIFACTS_EXPORT_ORIGINAL_H_
#define ONNXGRAD_ARTIFACTS_EXPORT_ORIGINAL_H_

#include <filesystem>

#include "artifacts/export/job.h"

namespace onnxgrad {

// For the manifest in `folder`. `path` is empty if the model came as bytes.
absl::StatusOr<Manifest::Original> DescribeOriginal(ModelFile& model,
                                                    const std::filesystem::path& path,
                                                    const std::filesystem::path& folder);

// The model that --model or the manifest names. An Obstacle if only the manifest's word fails.
absl::StatusOr<ModelFile::Ptr> OpenOriginal(ExportJob& job);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_EXPORT_ORIGINAL_H_
