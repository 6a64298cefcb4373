// Adapters in the files of Hugging Face's PEFT.

#ifndef ONNXGRAD_ARTIFACTS_EXPORT_PEFT_H_
#define ONNXGRAD_ARTIFACTS_EXPORT_PEFT_H_

#include <vector>

#include "artifacts/export/job.h"

namespace onnxgrad {

absl::StatusOr<std::vector<OutputFile>> PeftFiles(const ExportJob& job);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_EXPORT_PEFT_H_
