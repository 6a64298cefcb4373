// Refuses to train what an export has destroyed beyond repair.

#ifndef ONNXGRAD_PARAMETERS_EXPORT_LOSSES_H_
#define ONNXGRAD_PARAMETERS_EXPORT_LOSSES_H_

#include <string>
#include <vector>

#include "parameters/provenance.h"
#include "parameters/selection.h"

namespace onnxgrad {

// `by_default` tells that no option chose the `trainable` tensors.
absl::Status CheckExportLosses(const ExportRecord& record, const Selections& selections,
                               const Values& trainable, bool by_default,
                               std::vector<std::string>& warnings);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_EXPORT_LOSSES_H_
