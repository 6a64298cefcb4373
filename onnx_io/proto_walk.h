// Visits the parts of a ModelProto, wherever they are nested.

#ifndef ONNXGRAD_ONNX_IO_PROTO_WALK_H_
#define ONNXGRAD_ONNX_IO_PROTO_WALK_H_

#include <algorithm>
#include <functional>
#include <set>
#include <string>

#include "onnx_io/proto_structure.h"

namespace onnxgrad {

// Visits the graph, then those within it. `outer` is null for the first.
using GraphVisitor = std::function<void(onnx::GraphProto& graph, const onnx::GraphProto* outer)>;
void ForEachGraph(onnx::GraphProto& graph, const GraphVisitor& visit);

// The nodes of each graph and of each function.
void ForEachNodeList(onnx::ModelProto& model, const std::function<void(NodeProtos&)>& visit);

// All initializers, and the tensors of all attributes.
std::vector<onnx::TensorProto*> AllTensors(onnx::ModelProto& model);

// Without the initializers, which older models list as inputs too.
std::vector<const onnx::ValueInfoProto*> TrueInputs(const onnx::GraphProto& graph);

// The values that a node reads, or that a graph or function returns.
std::set<std::string> NamesInUse(onnx::ModelProto& model);

// Keeps the order, and the places in memory of the rest.
template <typename Item>
void KeepIf(google::protobuf::RepeatedPtrField<Item>& items, const auto& is_kept) {
  const auto end = std::stable_partition(items.pointer_begin(), items.pointer_end(),
                                         [&](const Item* item) { return is_kept(*item); });
  const auto kept = static_cast<int>(end - items.pointer_begin());
  items.DeleteSubrange(kept, items.size() - kept);
}

// Deletes the nodes, initializers and inputs that the outputs do not need, but for `kept_inputs`.
absl::Status DropUnneeded(onnx::ModelProto& model, const std::set<std::string>& kept_inputs);

// Wherever the graph, or one within it, defines, declares or reads the value.
void RenameValue(onnx::GraphProto& graph, const std::string& from, const std::string& to);

// A new node, just before `next`. Pointers to the others stay valid.
onnx::NodeProto& InsertNode(NodeProtos& nodes, const onnx::NodeProto& next);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_PROTO_WALK_H_
