// Warns where an export has made training differ from training the module that was exported.

#ifndef ONNXGRAD_PARAMETERS_EXPORT_WARNINGS_H_
#define ONNXGRAD_PARAMETERS_EXPORT_WARNINGS_H_

#include <string>
#include <vector>

#include "parameters/provenance.h"

namespace onnxgrad {

// Only of what concerns the `trainable` tensors. `by_default` tells that no option chose them.
void WarnOfExportChanges(const ImportedModel& model, const ExportRecord& record,
                         const Values& trainable, bool by_default,
                         std::vector<std::string>& warnings);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_EXPORT_WARNINGS_H_
