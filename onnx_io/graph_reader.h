// Turns NodeProtos into nodes: those of a model's graph, of its subgraphs and of functions.

#ifndef ONNXGRAD_ONNX_IO_GRAPH_READER_H_
#define ONNXGRAD_ONNX_IO_GRAPH_READER_H_

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ir/proto.h"
#include "onnx_io/import.h"
#include "onnx_io/proto_structure.h"

namespace onnxgrad {

// The names of one graph or function.
struct NameScope {
  const NameScope* outer = nullptr;
  const onnx::GraphProto* graph = nullptr;  // Null in a function.
  absl::flat_hash_map<std::string, Value> values;
  absl::flat_hash_map<std::string, const onnx::ValueInfoProto*> declared;
};

// Records its faults in the arena.
class GraphReader {
 public:
  // What all readers of one file share. Calls that are not inlined keep it alive.
  struct Source {
    Source(ModelFile::Ptr model_file, ImportOptions import_options);

    ModelFile::Ptr file;
    ImportOptions options;
    FunctionTable functions;
    DimReader read_dim = SymbolNamed;
    size_t nodes_read = 0;
    std::vector<Initializer> initializers;
    Values constants;
    absl::flat_hash_map<const onnx::TensorProto*, Value> weights;
    absl::flat_hash_map<const onnx::NodeProto*, Values> attribute_weights;
  };

  GraphReader(Arena& arena, std::shared_ptr<Source> source, Opsets opsets)
      : arena_(arena), source_(std::move(source)), opsets_(std::move(opsets)) {}

  // Reads the initializers and nodes of `scope.graph`, whose inputs `scope` must hold already.
  // Returns its outputs.
  Values ReadGraph(NameScope& scope);

  Values ReadFunction(const onnx::FunctionProto& function, const Values& inputs,
                      const Attributes& attributes, const std::vector<bool>& wanted,
                      const std::string& caller) const;

 private:
  void Define(NameScope& scope, const std::string& name, Value value);
  Value Lookup(const NameScope& scope, const std::string& name);
  Value ReadInitializer(const onnx::TensorProto& proto, const NameScope& scope);
  void ReadNodes(const NodeProtos& nodes, NameScope& scope,
                 const std::optional<std::vector<std::string>>& wanted);
  Values ReadNode(const onnx::NodeProto& proto, NameScope& scope);
  std::optional<Attribute> ReadAttribute(const onnx::AttributeProto& proto, const Node& node);
  Value ReadConstant(const Node& node);
  Values ReadCall(Node node, const onnx::FunctionProto& function, size_t output_count);
  Values ReadOperator(Node node, const onnx::NodeProto& proto, const NameScope& scope);
  Values ReadLinearModel(const Node& node, const onnx::NodeProto& proto, NameScope& scope);
  std::string UnusedName(const std::string& wanted, const NameScope& scope) const;
  bool KeepsWhole(const Node& node) const;
  const Graph* ReadBody(const Node& node, const onnx::GraphProto& proto, const NameScope& scope);
  const Graph* ReadSubgraph(const onnx::GraphProto& proto, const NameScope& outer,
                            const std::vector<Type>& input_types, bool is_loop_body);

  Arena& arena_;
  std::shared_ptr<Source> source_;
  Opsets opsets_;
  const Attributes* call_attributes_ = nullptr;  // Set while reading a function.
  std::string caller_;  // The name of the call, or "" if the body is one of onnxgrad's own making.
};

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_GRAPH_READER_H_
