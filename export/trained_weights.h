// Reads what was trained, and checks that it fits the artifacts.

#ifndef ONNXGRAD_EXPORT_TRAINED_WEIGHTS_H_
#define ONNXGRAD_EXPORT_TRAINED_WEIGHTS_H_

#include <vector>

#include "export/job.h"

namespace onnxgrad {

// Fills in the job's `weights` and `trained`.
absl::Status LoadWeights(ExportJob& job);

// The original holds a copy of a tied weight for each form in which it reads that weight.
// LoadWeights adds these copies too.
absl::Status AddTiedCopies(ExportJob& job);

// With their roles, as far as the manifest or the model records them.
std::vector<PortInfo> EvalInputs(const ExportJob& job);

struct TrainedAdapter {
  AdapterInfo info;
  TensorPtr a;
  TensorPtr b;
};

// Those that can have an effect, in the manifest's order.
absl::StatusOr<std::vector<TrainedAdapter>> TrainedAdapters(const ExportJob& job);

// The manifest's "rank" or "alpha"; 1 if there are no adapters.
double LoraSetting(const ExportJob& job, const std::string& name);

// The weights of the checkpoint that belong to no adapter.
std::map<std::string, TensorPtr> PlainWeights(const ExportJob& job);

// Those of them that train, are running statistics, or were given other values.
absl::StatusOr<std::vector<std::string>> ChangedWeights(const ExportJob& job);

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_TRAINED_WEIGHTS_H_
