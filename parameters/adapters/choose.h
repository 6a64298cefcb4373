// --lora: resolves its patterns to weights, and gives those adapters.

#ifndef ONNXGRAD_PARAMETERS_ADAPTERS_CHOOSE_H_
#define ONNXGRAD_PARAMETERS_ADAPTERS_CHOOSE_H_

#include <vector>

#include "onnxgrad/manifest.h"
#include "parameters/adapters/add.h"
#include "parameters/provenance.h"
#include "parameters/selection.h"

namespace onnxgrad {

AdapterSettings AdapterSettingsFrom(const Options& options);

inline constexpr char kAllLinear[] = "all-linear";

// Afterwards `model` is as if it had been exported with the adapters, which follow its other
// initializers, and `manifest` describes them. Returns each pattern with the adapters that it led
// to.
absl::StatusOr<std::vector<Selection::Glob>> AdaptModel(Arena& arena, ImportedModel& model,
                                                        ExportRecord& record,
                                                        const Options& options, Manifest& manifest,
                                                        std::vector<std::string>& warnings);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_ADAPTERS_CHOOSE_H_
