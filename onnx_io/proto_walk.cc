#include "onnx_io/proto_walk.h"

#include <algorithm>

namespace onnxgrad {
namespace {

void ForEachSubgraph(NodeProtos& nodes, const onnx::GraphProto* outer, const GraphVisitor& visit) {
  for (onnx::NodeProto& node : nodes) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (!attribute.has_g()) continue;
      visit(*attribute.mutable_g(), outer);
      ForEachSubgraph(*attribute.mutable_g()->mutable_node(), &attribute.g(), visit);
    }
  }
}

// Those within functions too.
std::vector<onnx::GraphProto*> AllGraphs(onnx::ModelProto& model) {
  std::vector<onnx::GraphProto*> graphs;
  const auto add = [&](onnx::GraphProto& graph, const onnx::GraphProto*) {
    graphs.push_back(&graph);
  };
  ForEachGraph(*model.mutable_graph(), add);
  for (onnx::FunctionProto& function : *model.mutable_functions())
    ForEachSubgraph(*function.mutable_node(), nullptr, add);
  return graphs;
}

}  // namespace

void ForEachGraph(onnx::GraphProto& graph, const GraphVisitor& visit) {
  visit(graph, nullptr);
  ForEachSubgraph(*graph.mutable_node(), &graph, visit);
}

void ForEachNodeList(onnx::ModelProto& model, const std::function<void(NodeProtos&)>& visit) {
  for (onnx::GraphProto* graph : AllGraphs(model)) visit(*graph->mutable_node());
  for (onnx::FunctionProto& function : *model.mutable_functions()) visit(*function.mutable_node());
}

std::vector<onnx::TensorProto*> AllTensors(onnx::ModelProto& model) {
  std::vector<onnx::TensorProto*> tensors;
  for (onnx::GraphProto* graph : AllGraphs(model)) {
    for (onnx::TensorProto& tensor : *graph->mutable_initializer()) tensors.push_back(&tensor);
  }
  ForEachNodeList(model, [&](NodeProtos& nodes) {
    for (onnx::NodeProto& node : nodes) {
      for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
        if (attribute.has_t()) tensors.push_back(attribute.mutable_t());
        for (onnx::TensorProto& tensor : *attribute.mutable_tensors()) tensors.push_back(&tensor);
      }
    }
  });
  return tensors;
}

std::set<std::string> NamesInUse(onnx::ModelProto& model) {
  std::set<std::string> names;
  ForEachNodeList(model, [&](const NodeProtos& nodes) {
    for (const onnx::NodeProto& node : nodes)
      names.insert(node.input().begin(), node.input().end());
  });
  for (const onnx::GraphProto* graph : AllGraphs(model)) {
    for (const onnx::ValueInfoProto& output : graph->output()) names.insert(output.name());
  }
  for (const onnx::FunctionProto& function : model.functions())
    names.insert(function.output().begin(), function.output().end());
  names.erase("");
  return names;
}

std::vector<const onnx::ValueInfoProto*> TrueInputs(const onnx::GraphProto& graph) {
  std::set<std::string_view> weights;
  for (const auto& tensor : graph.initializer()) weights.insert(tensor.name());
  std::vector<const onnx::ValueInfoProto*> inputs;
  for (const auto& input : graph.input()) {
    if (!weights.contains(input.name())) inputs.push_back(&input);
  }
  return inputs;
}

absl::Status DropUnneeded(onnx::ModelProto& model, const std::set<std::string>& kept_inputs) {
  onnx::GraphProto& graph = *model.mutable_graph();
  std::vector<std::string> outputs;
  for (const onnx::ValueInfoProto& output : graph.output()) outputs.push_back(output.name());
  const auto order = SortNodes(graph.node(), outputs);
  if (!order.ok()) return order.status();
  const std::set<const onnx::NodeProto*> needed(order->begin(), order->end());
  KeepIf(*graph.mutable_node(),
         [&](const onnx::NodeProto& node) { return needed.contains(&node); });
  std::set<std::string> used = NamesInUse(model);
  used.insert(kept_inputs.begin(), kept_inputs.end());
  const auto is_used = [&used](const auto& item) { return used.contains(item.name()); };
  KeepIf(*graph.mutable_input(), is_used);
  KeepIf(*graph.mutable_initializer(), is_used);
  KeepIf(*graph.mutable_value_info(), is_used);
  return absl::OkStatus();
}

void RenameValue(onnx::GraphProto& graph, const std::string& from, const std::string& to) {
  const auto rename = [&](auto& items) {
    for (auto& item : items) {
      if (item.name() == from) item.set_name(to);
    }
  };
  ForEachGraph(graph, [&](onnx::GraphProto& one, const onnx::GraphProto* /*outer*/) {
    rename(*one.mutable_initializer());
    for (auto* infos : {one.mutable_input(), one.mutable_output(), one.mutable_value_info()})
      rename(*infos);
    for (onnx::NodeProto& node : *one.mutable_node()) {
      for (auto* names : {node.mutable_input(), node.mutable_output()})
        std::replace(names->begin(), names->end(), from, to);
    }
  });
}

onnx::NodeProto& InsertNode(NodeProtos& nodes, const onnx::NodeProto& next) {
  onnx::NodeProto& added = *nodes.Add();
  std::rotate(std::find(nodes.pointer_begin(), nodes.pointer_end(), &next), nodes.pointer_end() - 1,
              nodes.pointer_end());
  return added;
}

}  // namespace onnxgrad
