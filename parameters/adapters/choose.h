// --lora: resolves its patterns to weights, and gives those adapters.

#ifndef ONNXGRAD_PARAMETERS_ADAPTERS_CHOOSE_H_
#define ONNXGRAD_PARAMETERS_ADAPTERS_CHOOSE_H_

#include <vector>

#include "onnxgrad/artifacts.h"
#include "parameters/adapters/add.h"
#include "parameters/provenance.h"
#include "parameters/selection.h"

namespace onnxgrad {

AdapterSettings AdapterSettingsFrom(const Options& options);

// Afterwards `model` is as if it had been exported with the adapters, which follow its other
// initializers. Returns each pattern with the adapters that it led to. `stopped` is as for
// AddAdapters.
absl::StatusOr<std::vector<Selection::Glob>> AdaptModel(Arena& arena, ImportedModel& model,
                                                        ExportRecord& record,
                                                        const Options& options,
                                                        const std::vector<std::string>& stopped);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_ADAPTERS_CHOOSE_H_
