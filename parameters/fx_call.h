// Reads what PyTorch's dynamo exporter records of the module's code: the call that each node stems
// from, and the module's tensors that those calls name.

#ifndef ONNXGRAD_PARAMETERS_FX_CALL_H_
#define ONNXGRAD_PARAMETERS_FX_CALL_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "onnx/onnx_pb.h"

namespace onnxgrad {

// Keys in the metadata of an initializer.
inline constexpr char kFoldedFromKey[] = "pkg.onnxscript.optimizer.folded_from";
inline constexpr char kInputKindKey[] = "pkg.torch.export.graph_signature.InputSpec.kind";

struct FxCall {
  std::string name;      // Of its result: "linear_1". Several nodes may stem from one call.
  std::string function;  // "linear".
  std::string module;    // The module whose code made the call: "layers.0.fc".
  // The positional ones. A tensor is "%name"; the list that `cat` takes is spread out.
  std::vector<std::string> arguments;

  // "" if the call has no argument there.
  std::string Argument(size_t position) const;

  // The argument that `node`, which stems from this call, reads at `slot`, provided that no other
  // node of the call computed that input. "None" for a constant of the exporter's own making.
  // Nothing where the exporter's way of writing the function is not known here.
  std::optional<std::string> ArgumentAt(const onnx::NodeProto& node, int slot) const;

  // Whether it is a batch norm that normalizes by the batch and updates running statistics.
  bool UpdatesStatistics() const;
};

// Nothing if the node has no such record.
std::optional<FxCall> ReadFxCall(const onnx::NodeProto& node);

struct ModuleTensor {
  std::string name;  // As in state_dict().
  bool is_parameter = false;
};

// The module's parameters and buffers, by the arguments that stand for them, such as "%p_fc_bias".
using ModuleTensors = std::map<std::string, ModuleTensor>;
ModuleTensors ReadModuleTensors(const onnx::GraphProto& graph);

// "permute" for "permute_3" and "%permute_3": a result is named after the function that gave it.
std::string FunctionOf(const std::string& result);

// The strings of a Python list.
std::vector<std::string> QuotedWords(const std::string& text);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_FX_CALL_H_
