// --lora: resolves its patterns to weights, and gives those adapters.

#ifndef ONNXGRAD_ARTIFACTS_ADAPTERS_H_
#define ONNXGRAD_ARTIFACTS_ADAPTERS_H_

#include <vector>

#include "artifacts/provenance.h"
#include "artifacts/selection.h"
#include "onnxgrad/artifacts.h"
#include "passes/add_adapters.h"

namespace onnxgrad {

AdapterSettings AdapterSettingsFrom(const Options& options);

// Afterwards `model` is as if it had been exported with the adapters, which follow its other
// initializers. Returns each pattern with the adapters that it led to.
absl::StatusOr<std::vector<Selection::Glob>> AdaptModel(Arena& arena, ImportedModel& model,
                                                        ExportRecord& record,
                                                        const Options& options);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_ADAPTERS_H_
