// What the ways of exporting share.

#ifndef ONNXGRAD_ARTIFACTS_EXPORT_JOB_H_
#define ONNXGRAD_ARTIFACTS_EXPORT_JOB_H_

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/output_folder.h"
#include "base/status.h"
#include "checkpoint/artifact_set.h"
#include "onnx_io/model_file.h"
#include "onnxgrad/export.h"

namespace onnxgrad {

struct ExportJob {
  const ExportOptions& options;
  ArtifactSet set;  // Its `files` grow to all that the export reads, and so must not replace.
  ModelFile::Ptr eval_file;
  std::map<std::string, TensorPtr> weights;  // What the eval model takes from the checkpoint.
  std::set<std::string> trained;             // Those of them that have a gradient.
  ExportReport report;
};

// Says that the original graph cannot take what was trained, although the eval model can.
absl::Status Obstacle(const auto&... parts) { return absl::AbortedError(Text(parts...)); }
inline bool IsObstacle(const absl::Status& status) { return absl::IsAborted(status); }

inline constexpr char kNothingTrainedWarning[] =
    "no parameter that trains reaches an output, so the export computes what the original did. "
    "Name a tensor that depends on them with --output-name.";

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_EXPORT_JOB_H_
