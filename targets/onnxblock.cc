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

// No runtime loads an eval model whose BatchNormalization has the outputs of training mode.
bool DropStatisticsOutputs(onnx::NodeProto& node, const std::set<std::string>& used) {
  const auto trains = [](const onnx::AttributeProto& attribute) {
    return attribute.name() == "training_mode" && attribute.i() != 0;
  };
  if (node.op_type() != "BatchNormalization" || std::ranges::any_of(node.attribute(), trains))
    return false;
  const int before = node.output_size();
  while (node.output_size() > 1 && !used.contains(*node.output().rbegin()))
    node.mutable_output()->RemoveLast();
  return node.output_size() < before;
}

// onnxruntime-training's kernel has this default, which ONNX lacks.
bool IgnoreMinusOne(onnx::NodeProto& node) {
  if (node.op_type() != "SoftmaxCrossEntropyLoss" ||
      std::ranges::count(node.attribute(), "ignore_index", &onnx::AttributeProto::name) > 0)
    return false;
  onnx::AttributeProto& ignored = *node.add_attribute();
  ignored.set_name("ignore_index");
  ignored.set_type(onnx::AttributeProto::INT);
  ignored.set_i(-1);
  return true;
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

bool MendOnnxblockModel(onnx::ModelProto& model) {
  if (model.producer_name() == "onnxgrad") return false;
  const std::set<std::string> used = NamesInUse(model);
  bool has_changed = false;
  for (onnx::NodeProto& node : *model.mutable_graph()->mutable_node())
    has_changed |= DropStatisticsOutputs(node, used) || IgnoreMinusOne(node);
  return has_changed;
}

std::vector<std::string> OutputsBeforeLoss(const onnx::GraphProto& graph) {
  // A blocks.Linear is a layer of the network, and so is all that leads to one.
  std::set<std::string> before_layers;
  std::set<std::string> of_network;
  std::set<const onnx::NodeProto*> of_loss;
  for (auto node = graph.node().rbegin(); node != graph.node().rend(); ++node) {
    const bool is_layer = (node->op_type() == "Gemm" && node->input_size() > 1 &&
                           node->input(1).starts_with("onnx::linear.")) ||
                          (node->output_size() > 0 && before_layers.contains(node->output(0)));
    if (is_layer) before_layers.insert(node->input().begin(), node->input().end());
    if (IsOfBlock(*node) && !is_layer) {
      of_loss.insert(&*node);
    } else {
      of_network.insert(node->output().begin(), node->output().end());
    }
  }
  std::vector<std::string> names;
  for (const onnx::NodeProto& node : graph.node()) {
    for (const std::string& input : node.input()) {
      if (of_loss.contains(&node) && !input.empty() && of_network.erase(input) > 0)
        names.push_back(input);
    }
  }
  if (!names.empty()) return names;
  for (const onnx::ValueInfoProto& output : graph.output()) names.push_back(output.name());
  return names;
}

}  // namespace onnxgrad
