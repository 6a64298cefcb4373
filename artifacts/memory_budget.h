// Chooses how much the backward pass computes again.

#ifndef ONNXGRAD_ARTIFACTS_MEMORY_BUDGET_H_
#define ONNXGRAD_ARTIFACTS_MEMORY_BUDGET_H_

#include <functional>
#include <optional>

#include "artifacts/generation.h"

namespace onnxgrad {

// The pass that stops a generation whose step would not fit.
absl::Status CheckMemoryBudget(Generation& g);

struct Attempt {
  absl::Status status;
  std::optional<uint64_t> step_memory;
};

// Generates with the plan that the options ask for. With a budget, tries each from the fastest on.
absl::Status TryMemoryPlans(const Options& options,
                            const std::function<Attempt(Rebuilt)>& generate);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_MEMORY_BUDGET_H_
