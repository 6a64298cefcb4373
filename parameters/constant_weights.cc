#include "parameters/constant_weights.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "parameters/uses.h"

namespace onnxgrad {
namespace {

bool IsKernel(Value tensor, const Uses& uses) {
  return IsFloat(tensor.dtype()) && tensor.has_rank() && tensor.rank() >= 2 &&
         std::ranges::any_of(uses.Of(tensor), IsLayerWeight);
}

// PyTorch's exporters and onnxblock's blocks name their Constant nodes so, and put no weights
// there.
bool IsFromPyTorchOrBlock(Value tensor) {
  return tensor.def()->name.starts_with("onnx::") ||
         absl::StrContains(tensor.def()->name, "/Constant_");
}

}  // namespace

void TakeWeightsFromConstants(const onnx::ModelProto& proto, ImportedModel& model) {
  if (model.constants.empty() ||
      (proto.producer_name() == "pytorch" && !model.initializers.empty()))
    return;
  const Uses uses(AllNodes(ValuesOf(model.outputs)));
  const auto is_kernel = [&](Value tensor) { return IsKernel(tensor, uses); };
  if (std::ranges::any_of(model.initializers, is_kernel, &Initializer::value) ||
      std::ranges::none_of(model.constants, is_kernel))
    return;
  std::erase_if(model.constants, [&](Value tensor) {
    if (!IsFloat(tensor.dtype()) || tensor.rank() == 0 || tensor.def()->baked ||
        IsFromPyTorchOrBlock(tensor))
      return false;
    model.initializers.push_back({tensor});
    return true;
  });
}

void WarnOfConstantLayers(const ImportedModel& model, std::vector<std::string>& warnings) {
  const std::vector<const Node*> nodes = AllNodes(ValuesOf(model.outputs));
  const Uses uses(nodes);
  std::vector<std::string> constants;
  std::string arguments;
  for (const Value tensor : model.constants) {
    if (IsFromPyTorchOrBlock(tensor) || !IsKernel(tensor, uses)) continue;
    constants.push_back(tensor.def()->name);
    arguments += Text(" ", Quote(tensor.def()->name));
  }
  if (!constants.empty()) {
    warnings.push_back(Text("the model keeps the weights of ", Count(constants.size(), "layer"),
                            " in Constant nodes, which do not train by default. To train them too, "
                            "give --requires-grad '*'",
                            arguments, "."));
  }
  std::vector<std::string> filled;
  for (const Node* node : nodes) {
    if (node->Is("ConstantOfShape") && node->inputs[0].constant_ints() &&
        IsKernel(node->outputs[0], uses))
      filled.push_back(node->outputs[0].def()->name);
  }
  if (filled.empty()) return;
  warnings.push_back(Text("the weights ", QuoteAll(filled, 3),
                          " are one number repeated by ConstantOfShape, and cannot train. If the "
                          "file is a placeholder, get the one with the real weights."));
}

}  // namespace onnxgrad
