// The parts of a ModelProto at any depth, as flat lists.

#ifndef ONNXGRAD_TESTS_FUZZ_MODEL_PARTS_H_
#define ONNXGRAD_TESTS_FUZZ_MODEL_PARTS_H_

#include <string>
#include <vector>

#include "onnx/onnx_pb.h"

namespace onnxgrad {

class ModelParts {
 public:
  explicit ModelParts(onnx::ModelProto& model) {
    Add(*model.mutable_graph());
    for (auto& function : *model.mutable_functions()) {
      for (auto& name : *function.mutable_input()) names.push_back(&name);
      for (auto& name : *function.mutable_output()) names.push_back(&name);
      for (auto& node : *function.mutable_node()) Add(node);
    }
  }

  std::vector<onnx::GraphProto*> graphs;
  std::vector<onnx::NodeProto*> nodes;
  std::vector<onnx::AttributeProto*> attributes;
  std::vector<onnx::TensorProto*> tensors;
  std::vector<onnx::ValueInfoProto*> declarations;
  std::vector<std::string*> names;  // Every mention of a value.

 private:
  void Add(onnx::GraphProto& graph) {
    graphs.push_back(&graph);
    for (auto* list : {graph.mutable_input(), graph.mutable_output(), graph.mutable_value_info()}) {
      for (auto& declaration : *list) {
        declarations.push_back(&declaration);
        names.push_back(declaration.mutable_name());
      }
    }
    for (auto& tensor : *graph.mutable_initializer()) {
      tensors.push_back(&tensor);
      names.push_back(tensor.mutable_name());
    }
    for (auto& node : *graph.mutable_node()) Add(node);
  }

  void Add(onnx::NodeProto& node) {
    nodes.push_back(&node);
    for (auto& name : *node.mutable_input()) names.push_back(&name);
    for (auto& name : *node.mutable_output()) names.push_back(&name);
    for (auto& attribute : *node.mutable_attribute()) {
      attributes.push_back(&attribute);
      if (attribute.has_t()) tensors.push_back(attribute.mutable_t());
      if (attribute.has_g()) Add(*attribute.mutable_g());
    }
  }
};

}  // namespace onnxgrad

#endif  // ONNXGRAD_TESTS_FUZZ_MODEL_PARTS_H_
