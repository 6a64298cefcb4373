// Tells the float initializers that an exporter left in the model from the parameters.

#ifndef ONNXGRAD_PARAMETERS_NON_PARAMETERS_H_
#define ONNXGRAD_PARAMETERS_NON_PARAMETERS_H_

#include <string>

#include "absl/container/flat_hash_map.h"
#include "autograd/rules.h"
#include "onnx_io/import.h"
#include "parameters/provenance.h"

namespace onnxgrad {

// Why each is no parameter.
using NonParameters = absl::flat_hash_map<const ValueDef*, std::string>;

// For each tensor of which the file does not tell whether it is a parameter: what it looks like.
using Doubts = absl::flat_hash_map<const ValueDef*, std::string>;

// The first of `roots` is the loss.
NonParameters FindNonParameters(const ImportedModel& model, const ExportRecord& record,
                                const Rules& rules, const Values& roots, Doubts& doubts);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_NON_PARAMETERS_H_
