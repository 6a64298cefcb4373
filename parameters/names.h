// The parts of the names that exporters and quantizers give to weights.

#ifndef ONNXGRAD_PARAMETERS_NAMES_H_
#define ONNXGRAD_PARAMETERS_NAMES_H_

#include <optional>
#include <string>
#include <utility>

namespace onnxgrad {

// Whether an exporter made the name up: "val_25", "onnx::MatMul_407" or "407".
bool IsNumberedName(const std::string& name);

// The name of a weight before onnxruntime's quantizers appended to it, or Optimum did where it
// merged two decoders.
std::string WithoutToolSuffixes(const std::string& name);

// The TorchScript exporter names each node after the modules that were being called:
// "layers.0.mlp.0" for "/layers.0/mlp/mlp.0/MatMul". Nothing for a name of another form.
std::optional<std::string> ModuleOfNode(const std::string& node_name);

// That exporter gives the second use of a name "_1", and so on. Returns the name and that number.
std::pair<std::string, int> SplitRepetition(const std::string& name);

// Whether the dotted `name` is `first` but for the marks of repeated calls.
bool RepeatsModule(const std::string& name, const std::string& first);

// "layers.0.fc" and "weight" for "layers.0.fc.weight", and back.
std::string ModuleOf(const std::string& name);
std::string LeafOf(const std::string& name);
std::string JoinName(const std::string& module, const std::string& leaf);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_NAMES_H_
