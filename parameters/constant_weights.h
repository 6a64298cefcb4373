// Layers whose weights are no initializers.

#ifndef ONNXGRAD_PARAMETERS_CONSTANT_WEIGHTS_H_
#define ONNXGRAD_PARAMETERS_CONSTANT_WEIGHTS_H_

#include <string>
#include <vector>

#include "onnx_io/import.h"

namespace onnxgrad {

// Some producers, such as Paddle2ONNX, keep every weight in a Constant node, and some tools leave a
// few there. Those tensors become initializers, and are then judged like any others.
void TakeWeightsFromConstants(const onnx::ModelProto& proto, ImportedModel& model);

// Warns of layers whose weights are computed by ConstantOfShape, and so cannot train.
void WarnOfPlaceholderWeights(const ImportedModel& model, std::vector<std::string>& warnings);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_CONSTANT_WEIGHTS_H_
