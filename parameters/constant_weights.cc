#include "parameters/constant_weights.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "parameters/names.h"
#include "parameters/uses.h"
#include "parameters/weight_products.h"

namespace onnxgrad {
namespace {

bool IsKernel(Value tensor, const Uses& uses) {
  return IsFloat(tensor.dtype()) && tensor.has_rank() && tensor.rank() >= 2 &&
         std::ranges::any_of(uses.Of(tensor), IsLayerWeight);
}

// PyTorch's exporters and onnxblock's blocks put no weights into Constant nodes.
bool IsFromPyTorchOrBlock(Value tensor, bool is_pytorch_file) {
  const std::string& name = tensor.def()->name;
  return name.starts_with("onnx::") || absl::StrContains(name, "/Constant_") ||
         (is_pytorch_file && !IsOneOf(LeafOf(name), {"weight", "bias"}));
}

}  // namespace

void TakeWeightsFromConstants(const onnx::ModelProto& proto, ImportedModel& model) {
  if (model.constants.empty()) return;
  const Uses uses(AllNodes(ValuesOf(model.outputs)));
  const auto is_kernel = [&](Value tensor) { return IsKernel(tensor, uses); };
  const bool has_stored_kernels =
      std::ranges::any_of(model.initializers, is_kernel, &Initializer::value);
  const bool is_pytorch_file = proto.producer_name() == "pytorch" && !model.initializers.empty();
  const bool holds_all_weights =
      !has_stored_kernels && std::ranges::any_of(model.constants, is_kernel);
  std::set<std::string> of_loss;
  for (const onnx::NodeProto& node : proto.graph().node()) {
    if (node.doc_string() == kLibraryNodeMark)
      of_loss.insert(node.output().begin(), node.output().end());
  }
  // Beside initializers, a Constant counts only as a part of a layer. One that is added must have a
  // number for each output, unlike an offset or a mask.
  const auto is_part_of_layer = [&](Value tensor) {
    const bool is_vector =
        std::ranges::count_if(tensor.shape(), [](const Dim& dim) { return !dim.Is(1); }) == 1;
    return std::ranges::any_of(uses.Of(tensor), [&](const Use& use) {
      const Node* layer = LayerOfBias(use);
      const bool is_table = use.node->Is("Gather") && use.slot == 0 && tensor.rank() == 2 &&
                            !use.node->inputs[1].def()->contents;
      return IsLayerWeight(use) || is_table ||
             (is_vector && layer != nullptr &&
              (layer == use.node || AsWeightLayer(*layer) || layer->op_type.starts_with("Conv")));
    });
  };
  std::erase_if(model.constants, [&](Value tensor) {
    if (!IsFloat(tensor.dtype()) || tensor.rank() == 0 || tensor.def()->baked ||
        IsFromPyTorchOrBlock(tensor, is_pytorch_file) || of_loss.contains(tensor.def()->name) ||
        !(holds_all_weights || is_part_of_layer(tensor)))
      return false;
    model.initializers.push_back({tensor});
    return true;
  });
}

void WarnOfPlaceholderWeights(const ImportedModel& model, std::vector<std::string>& warnings) {
  const std::vector<const Node*> nodes = AllNodes(ValuesOf(model.outputs));
  const Uses uses(nodes);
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
