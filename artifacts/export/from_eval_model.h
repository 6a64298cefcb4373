// Export without the original: the eval model, cut off at the wanted outputs, with the checkpoint's
// tensors as its weights.

#ifndef ONNXGRAD_ARTIFACTS_EXPORT_FROM_EVAL_MODEL_H_
#define ONNXGRAD_ARTIFACTS_EXPORT_FROM_EVAL_MODEL_H_

#include <set>
#include <string>
#include <vector>

#include "artifacts/export/job.h"

namespace onnxgrad {

// The files of a model named `name`, which comes last. Fills in the report's inputs and outputs.
absl::StatusOr<std::vector<OutputFile>> CutEvalModel(ExportJob& job, const std::string& name);

// Those inputs of the eval model, weights included, that the wanted outputs depend on.
absl::StatusOr<std::set<std::string>> InputsOfForwardPass(const ExportJob& job);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_EXPORT_FROM_EVAL_MODEL_H_
