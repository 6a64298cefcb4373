// Exports a model of several files: each gets the trained weights that it holds.

#ifndef ONNXGRAD_EXPORT_SEVERAL_FILES_H_
#define ONNXGRAD_EXPORT_SEVERAL_FILES_H_

#include <vector>

#include "export/job.h"

namespace onnxgrad {

bool HasSeveralFiles(const ExportJob& job);

// The original becomes `name`, which comes last. The other files keep their names.
absl::StatusOr<std::vector<OutputFile>> EditSeveralFiles(ExportJob& job, const std::string& name);

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_SEVERAL_FILES_H_
