// Layers whose weights are no initializers.

#ifndef ONNXGRAD_PARAMETERS_CONSTANT_WEIGHTS_H_
#define ONNXGRAD_PARAMETERS_CONSTANT_WEIGHTS_H_

#include <string>
#include <vector>

#include "onnx_io/import.h"

namespace onnxgrad {

// Some producers, such as Paddle2ONNX, keep every weight in a Constant node. In such a file, the
// float tensors of those nodes become initializers, and are then judged like any others.
void TakeWeightsFromConstants(const onnx::ModelProto& proto, ImportedModel& model);

// Warns of the layers that the default choice of parameters passes over for that reason.
void WarnOfConstantLayers(const ImportedModel& model, std::vector<std::string>& warnings);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_CONSTANT_WEIGHTS_H_
