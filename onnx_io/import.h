// Reads a model into the IR: sorts and checks its nodes, inlines its functions, lifts each node to
// the newest opset, pins dims and infers shapes.

#ifndef ONNXGRAD_ONNX_IO_IMPORT_H_
#define ONNXGRAD_ONNX_IO_IMPORT_H_

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/graph.h"
#include "ir/model.h"
#include "onnx_io/model_file.h"

namespace onnxgrad {

using Metadata = std::map<std::string, std::string>;

struct ImportOptions {
  std::map<std::string, int64_t> dims;

  // Values for the first inputs, whose dims' names then stand for those values' dims.
  Values bound_inputs;

  // Whether calls of a function stay nodes, because it has a gradient rule of its own.
  std::function<bool(const std::string& domain, const std::string& name)> keeps_call;

  // May change the list of inputs before any node is read. Returns what the graph then reads under
  // some of their names.
  std::function<absl::StatusOr<std::map<std::string, Value>>(Ports& inputs)> replace_inputs;

  // May change the operands of a node of any graph, before the node is read.
  std::function<void(const onnx::GraphProto&, const onnx::NodeProto&, Node& node)> before_node;

  // Learns the value behind each name of each graph. A loop's body may be reported repeatedly.
  std::function<void(const onnx::GraphProto&, const std::string& name, Value)> on_value;
};

struct Initializer {
  Value value;
  Metadata metadata;      // What the exporter noted about it.
  bool is_fresh = false;  // Added by onnxgrad in order to train, so it needs no --requires-grad.
};

struct ImportedModel {
  Ports inputs;  // Without the bound ones.
  Ports outputs;
  std::vector<Initializer> initializers;
  Values constants;                                // The outputs of Constant nodes.
  absl::flat_hash_map<std::string, Value> values;  // Everything named in the main graph.
  std::set<std::string> dim_names;                 // Those of the inputs.
  Metadata metadata;
  int opset = 0;

  // Sorted.
  std::vector<std::string> names() const;

  // Adds a fresh initializer. A fault if the name is taken, or the tensor is too large.
  Value AddParameter(Arena& arena, const std::string& name, const TensorPtr& tensor);

  // Every value that an option may name, and the means to put rewritten ones in their places.
  Values roots() const;
  void SetRoots(const Values& roots);
};

absl::StatusOr<ImportedModel> ImportModel(Arena& arena, const ModelFile::Ptr& file,
                                          const ImportOptions& options);

// Adds the part of a function's body that the `wanted` outputs need; the others come back empty.
// `file` holds the function and those that it calls.
Values InlineFunction(Arena& arena, const ModelFile::Ptr& file, const onnx::FunctionProto& function,
                      const Values& inputs, const Attributes& attributes,
                      const std::vector<bool>& wanted);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_IMPORT_H_
