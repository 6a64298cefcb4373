#include "export/inference_mode.h"

#include <algorithm>

#include "ir/schema.h"
#include "onnx_io/proto_walk.h"

namespace onnxgrad {
namespace {

void SwitchDropout(onnx::NodeProto& node, const ImportedModel& imported, bool is_in_function) {
  constexpr int kTrainingMode = 2;
  if (node.input_size() <= kTrainingMode) return;
  const auto mode = imported.values.find(node.input(kTrainingMode));
  if (is_in_function || mode == imported.values.end() || !mode->second ||
      mode->second.constant_scalar() != 0)
    node.mutable_input()->RemoveLast();
}

// Before opset 14, the outputs for the statistics are what puts the node in training mode.
void SwitchBatchNorm(onnx::NodeProto& node, NodeProtos& nodes, const std::set<std::string>& used) {
  constexpr int kMean = 3;
  for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
    if (attribute.name() != "training_mode") continue;
    attribute.clear_ref_attr_name();
    attribute.set_i(0);
  }
  for (int i = 1; i < node.output_size() && kMean + i - 1 < node.input_size(); ++i) {
    if (!used.contains(node.output(i))) continue;
    onnx::NodeProto& copy = InsertNode(nodes, node);
    copy.set_op_type("Identity");
    copy.add_input(node.input(kMean + i - 1));
    copy.add_output(node.output(i));
  }
  while (node.output_size() > 1) node.mutable_output()->RemoveLast();
}

}  // namespace

void ToInferenceMode(onnx::ModelProto& model, const ImportedModel& imported) {
  const std::set<std::string> used = NamesInUse(model);
  // A function has names of its own.
  std::set<const NodeProtos*> outside_functions;
  ForEachGraph(*model.mutable_graph(), [&](const onnx::GraphProto& graph, const onnx::GraphProto*) {
    outside_functions.insert(&graph.node());
  });
  ForEachNodeList(model, [&](NodeProtos& nodes) {
    for (onnx::NodeProto* node : std::vector(nodes.pointer_begin(), nodes.pointer_end())) {
      if (node->domain() == kMicrosoftDomain && node->op_type() == "BatchNormInternal") {
        node->clear_domain();
        node->set_op_type("BatchNormalization");
        auto& attributes = *node->mutable_attribute();
        const auto mode =
            std::ranges::find(attributes, "training_mode", &onnx::AttributeProto::name);
        if (mode != attributes.end()) attributes.erase(mode);
      }
      if (!CanonicalDomain(node->domain()).empty()) continue;
      if (node->op_type() == "Dropout")
        SwitchDropout(*node, imported, !outside_functions.contains(&nodes));
      if (node->op_type() == "BatchNormalization") SwitchBatchNorm(*node, nodes, used);
    }
  });
}

}  // namespace onnxgrad
