// Export as an edit of the model that the artifacts were made from.

#ifndef ONNXGRAD_EXPORT_FROM_ORIGINAL_H_
#define ONNXGRAD_EXPORT_FROM_ORIGINAL_H_

#include <filesystem>
#include <vector>

#include "export/job.h"

namespace onnxgrad {

// The files of a model named `name`, which comes last, in the job's format. Fills in the report's
// inputs and outputs. Nothing if an output is wanted that only the eval model has.
absl::StatusOr<std::optional<std::vector<OutputFile>>> EditOriginal(ExportJob& job,
                                                                    const ModelFile::Ptr& original,
                                                                    const std::string& name);

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_FROM_ORIGINAL_H_
