// The parts of the names that exporters and quantizers give to weights.

#ifndef ONNXGRAD_PARAMETERS_NAMES_H_
#define ONNXGRAD_PARAMETERS_NAMES_H_

#include <string>

namespace onnxgrad {

// Whether an exporter made the name up: "val_25", "onnx::MatMul_407" or "407".
bool IsNumberedName(const std::string& name);

// The name of a weight before onnxruntime's quantizers appended to it.
std::string WithoutQuantizationSuffix(const std::string& name);

// "layers.0.fc" and "weight" for "layers.0.fc.weight", and back.
std::string ModuleOf(const std::string& name);
std::string LeafOf(const std::string& name);
std::string JoinName(const std::string& module, const std::string& leaf);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_NAMES_H_
