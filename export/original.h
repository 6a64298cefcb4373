// How artifacts know the model that they were made from.

#ifndef ONNXGRAD_EXPORT_ORIGINAL_H_
#define ONNXGRAD_EXPORT_ORIGINAL_H_

#include <filesystem>

#include "export/job.h"

namespace onnxgrad {

// For the manifest in `folder`. `path` is empty if the model came as bytes.
absl::StatusOr<Manifest::Original> DescribeOriginal(ModelFile& model,
                                                    const std::vector<ModelFile::Ptr>& other_files,
                                                    const std::filesystem::path& path,
                                                    const Options& options);

// The model that --model or the manifest names. An Obstacle if the manifest's is not at hand.
absl::StatusOr<ModelFile::Ptr> OpenOriginal(ExportJob& job);

// Those that the manifest lists, from the folder of `original`.
absl::StatusOr<std::vector<ModelFile::Ptr>> OpenOtherFiles(ExportJob& job,
                                                           const ModelFile& original);

// Where `output` is the original itself, copies that aside with a warning, and returns the copy's
// path. Else returns the option `model`.
absl::StatusOr<std::filesystem::path> KeepOriginalIfReplaced(ExportJob& job,
                                                             const std::filesystem::path& output);

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_ORIGINAL_H_
