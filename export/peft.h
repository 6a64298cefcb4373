// Adapters in the files of Hugging Face's PEFT.

#ifndef ONNXGRAD_EXPORT_PEFT_H_
#define ONNXGRAD_EXPORT_PEFT_H_

#include <vector>

#include "export/job.h"

namespace onnxgrad {

absl::StatusOr<std::vector<OutputFile>> PeftFiles(const ExportJob& job);

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_PEFT_H_
