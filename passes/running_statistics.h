// The mean and variance that a BatchNormalization in training mode updates.

#ifndef ONNXGRAD_PASSES_RUNNING_STATISTICS_H_
#define ONNXGRAD_PASSES_RUNNING_STATISTICS_H_

#include <string>
#include <vector>

#include "ir/graph.h"

namespace onnxgrad {

// The stored tensors among them, each once.
absl::StatusOr<Values> FindRunningStatistics(const Values& roots,
                                             std::vector<std::string>& warnings);

// Returns the roots, then the value of each statistic after the step. A layer that is applied
// several times updates its statistics once for each.
// With `unbiased`, the variance of n values counts n / (n - 1) times, as in PyTorch.
Values AppendUpdatedStatistics(Arena& arena, const Values& roots, const Values& statistics,
                               bool unbiased);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_RUNNING_STATISTICS_H_
