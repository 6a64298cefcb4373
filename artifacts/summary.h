// Describes what was generated, for the report and the manifest.

#ifndef ONNXGRAD_ARTIFACTS_SUMMARY_H_
#define ONNXGRAD_ARTIFACTS_SUMMARY_H_

#include "artifacts/generation.h"

namespace onnxgrad {

// Fills in both, but for the files.
absl::Status Summarize(Generation& g);

// The weights that are stored as integers. A note tells the matrix that a packed one holds.
std::vector<Report::Entry> QuantizedWeights(const ImportedModel& model);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_SUMMARY_H_
