#include "targets/onnxblock.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "onnx_io/proto_walk.h"
#include "targets/layout.h"

namespace onnxgrad {
namespace {

// For these, the generator put in a twin with further outputs, which only its backward pass reads.
void RestoreOperator(onnx::NodeProto& node) {
  const std::map<std::string, int> output_counts = {
      {"ConcatTraining", 1}, {"GRUTraining", 2}, {"LSTMTraining", 3}};
  const auto count = output_counts.find(node.op_type());
  if (node.domain() != kMicrosoftDomain || count == output_counts.end()) return;
  while (node.output_size() > count->second) node.mutable_output()->RemoveLast();
  node.set_op_type(node.op_type().substr(0, node.op_type().rfind("Training")));
  node.clear_domain();
}

// The blocks name their nodes "onnx::Sub::7".
bool IsOfBlock(const onnx::NodeProto& node) {
  return node.name().starts_with("onnx::") && absl::StrContains(node.name().substr(6), "::");
}

}  // namespace

bool IsOnnxblockTrainingModel(const onnx::ModelProto& model) {
  return model.producer_name() != "onnxgrad" &&
         std::ranges::count(model.graph().input(), kOrtResetFlag, &onnx::ValueInfoProto::name) > 0;
}

absl::Status CutOffBackwardPass(onnx::ModelProto& model) {
  onnx::GraphProto& graph = *model.mutable_graph();
  KeepIf(*graph.mutable_output(), [](const onnx::ValueInfoProto& output) {
    return !output.name().ends_with(kOrtAccumulatedSuffix);
  });
  std::set<std::string> inputs;
  for (const onnx::ValueInfoProto* input : TrueInputs(graph)) inputs.insert(input->name());
  RETURN_IF_ERROR(DropUnneeded(model, inputs));
  for (onnx::NodeProto& node : *graph.mutable_node()) RestoreOperator(node);
  return absl::OkStatus();
}

bool DropStatisticsOutputs(onnx::ModelProto& model) {
  if (model.producer_name() == "onnxgrad") return false;
  const std::set<std::string> used = NamesInUse(model);
  bool dropped = false;
  for (onnx::NodeProto& node : *model.mutable_graph()->mutable_node()) {
    const auto trains = [](const onnx::AttributeProto& attribute) {
      return attribute.name() == "training_mode" && attribute.i() != 0;
    };
    if (node.op_type() != "BatchNormalization" || std::ranges::any_of(node.attribute(), trains))
      continue;
    while (node.output_size() > 1 && !used.contains(*node.output().rbegin())) {
      node.mutable_output()->RemoveLast();
      dropped = true;
    }
  }
  return dropped;
}

std::vector<std::string> OutputsBeforeLoss(const onnx::GraphProto& graph) {
  std::set<std::string> of_network;
  std::vector<std::string> names;
  for (const onnx::NodeProto& node : graph.node()) {
    if (!IsOfBlock(node)) of_network.insert(node.output().begin(), node.output().end());
  }
  for (const onnx::NodeProto& node : graph.node()) {
    for (const std::string& input : node.input()) {
      if (IsOfBlock(node) && !input.empty() && of_network.erase(input) > 0) names.push_back(input);
    }
  }
  if (!names.empty()) return names;
  for (const onnx::ValueInfoProto& output : graph.output()) names.push_back(output.name());
  return names;
}

}  // namespace onnxgrad
