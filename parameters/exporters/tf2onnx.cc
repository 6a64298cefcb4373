// tf2onnx keeps one of several equal initializers and leaves no trace of the others, so layers
// that start with equal biases share one. Tools that simplify a model do the same.

#include <algorithm>
#include <set>

#include "parameters/exporter.h"
#include "parameters/uses.h"
#include "parameters/weight_products.h"

namespace onnxgrad {
namespace {

bool IsOneNumberRepeated(const Tensor& tensor) {
  const Contents elements = ReadElements(tensor, 64).value_or(Contents());
  return std::ranges::adjacent_find(elements, std::not_equal_to(), &Element::real) ==
         elements.end();
}

void ReadTf2onnx(const ExportedFile& file, ExportRecord& record) {
  const bool is_tf2onnx = file.proto.producer_name() == "tf2onnx";
  // PyTorch's exporters leave traces, which their own readers follow.
  const auto is_copy = [](const Node* node) {
    return node->Is("Identity") && node->name.starts_with("Identity_") &&
           node->inputs[0].def()->tensor != nullptr;
  };
  if (record.names_sources || (!is_tf2onnx && std::ranges::any_of(file.nodes, is_copy))) return;
  const Uses all_uses(file.nodes);
  for (const Initializer& initializer : file.model.initializers) {
    const Value bias = initializer.value;
    if (!IsFloat(bias.dtype()) || bias.rank() == 0) continue;
    // A layer that is applied twice reads all its weights twice.
    std::set<std::vector<const ValueDef*>> layers;
    std::vector<std::string> readers;
    for (const Use& use : all_uses.Of(bias)) {
      const Node* layer = LayerOfBias(use);
      if (layer == nullptr) continue;
      std::vector<const ValueDef*> weights;
      for (const Value input : Dependencies(*layer))
        weights.push_back(TraceWeight(input).weight.def());
      layers.insert(weights);
      readers.push_back(Text("the bias or scale of ", use.node->name));
    }
    if (readers.size() < 2) continue;
    // Any two of these signs make it a merge.
    const int signs =
        int{is_tf2onnx} + int{layers.size() > 1} + int{IsOneNumberRepeated(*bias.def()->tensor)};
    if (signs < 2) continue;
    record.weights[bias.def()].merged.assign(readers.begin() + 1, readers.end());
    record.how_to_keep_apart =
        "Name it with --frozen, or convert a model in which those tensors differ.";
  }
}

}  // namespace

Exporter Tf2onnxExporter() { return {ReadTf2onnx}; }

}  // namespace onnxgrad
