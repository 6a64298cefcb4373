// The eval model, cut off at the wanted outputs, with the checkpoint's tensors as its weights. It
// serves sets that record no original, and outputs that the original lacks. Adapters stay nodes.

#ifndef ONNXGRAD_EXPORT_FROM_EVAL_MODEL_H_
#define ONNXGRAD_EXPORT_FROM_EVAL_MODEL_H_

#include <set>
#include <string>
#include <vector>

#include "export/job.h"

namespace onnxgrad {

// The files of a model named `name`, which comes last. Fills in the report's inputs and outputs.
absl::StatusOr<std::vector<OutputFile>> CutEvalModel(ExportJob& job, const std::string& name);

// Those inputs of the eval model, weights included, that the wanted outputs depend on.
absl::StatusOr<std::set<std::string>> InputsOfForwardPass(const ExportJob& job);

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_FROM_EVAL_MODEL_H_
