// Visits the parts of a ModelProto, wherever they are nested.

#ifndef ONNXGRAD_ONNX_IO_PROTO_WALK_H_
#define ONNXGRAD_ONNX_IO_PROTO_WALK_H_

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

// The values that a node reads, or that a graph or function returns.
std::set<std::string> NamesInUse(onnx::ModelProto& model);

// A new node, just before `next`. Pointers to the others stay valid.
onnx::NodeProto& InsertNode(NodeProtos& nodes, const onnx::NodeProto& next);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_PROTO_WALK_H_
