// What the ways of exporting share.

#ifndef ONNXGRAD_EXPORT_JOB_H_
#define ONNXGRAD_EXPORT_JOB_H_

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/output_folder.h"
#include "base/status.h"
#include "checkpoint/artifact_set.h"
#include "export/formulas.h"
#include "ir/model.h"
#include "onnx_io/model_file.h"
#include "onnx_io/save_edited.h"
#include "onnxgrad/export.h"

namespace onnxgrad {

struct ExportJob {
  const ExportOptions& options;
  ArtifactSet set;  // Its `files` grow to all that the export reads, and so must not replace.
  ModelFile::Ptr eval_file;
  std::map<std::string, TensorPtr> weights;  // What the eval model takes from the checkpoint.
  std::set<std::string> trained;             // Those of them that have a gradient.
  Formulas formulas;
  ExportReport report;

  // Only while a set is being generated, and its export planned:
  const Model* eval_model = nullptr;  // In place of `eval_file`.
  const LateFileName* late_name = nullptr;
};

// Says that the original graph cannot take what was trained, although the eval model can.
absl::Status Obstacle(const auto&... parts) { return absl::AbortedError(Text(parts...)); }
inline bool IsObstacle(const absl::Status& status) { return absl::IsAborted(status); }

inline constexpr char kNothingTrainedWarning[] =
    "no parameter that trains reaches an output, so the export computes what the original did. "
    "Name a tensor that depends on them with `--output-name`.";

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_JOB_H_
