// A model's own proto, with what import has learnt about its values, for changes in place.

#ifndef ONNXGRAD_EXPORT_EDITOR_H_
#define ONNXGRAD_EXPORT_EDITOR_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "export/job.h"
#include "onnx_io/import.h"
#include "onnx_io/save_edited.h"

namespace onnxgrad {

class Editor {
 public:
  explicit Editor(ModelFile::Ptr file) : file_(std::move(file)) {}

  // Must come first. The imported model does not follow the changes.
  absl::Status Import();
  const ImportedModel& imported() const { return imported_; }
  ModelFile& file() { return *file_; }
  const NewElements& replaced() const { return replaced_; }

  // A weight is an initializer, a Constant node or the attribute of a linear model, in any graph.
  // Sibling graphs may each have one under the same name; they count as one if they are equal.
  bool HasWeight(const std::string& name) const { return weights_.contains(name); }
  absl::StatusOr<TensorPtr> Weight(const std::string& name) const;
  absl::Status SetWeight(const std::string& name, const TensorPtr& tensor);

  // Into the main graph. Returns its name, which is `wanted` if that is free.
  std::string AddWeight(const std::string& wanted, const TensorPtr& tensor);

  // Lists an initializer of the main graph as an input, so that a run may give it another value.
  absl::Status MakeOverridable(const std::string& name, const Type& type);

  // The node of the file that `node` stands for. None if it lies in a function or an expansion.
  struct Site {
    onnx::GraphProto* graph;
    onnx::NodeProto* node;
  };
  std::optional<Site> SiteOf(const Node& node) const;

  // What the nodes of `graph` call the value; "" if they cannot see it.
  std::string NameOf(Value value, const onnx::GraphProto& graph) const;

  // Adds a node before the site's, named as its output is.
  onnx::NodeProto& AddNode(const Site& next, const std::string& op_type,
                           const std::vector<std::string>& inputs, const std::string& wanted);

  // Frees the names of what has been deleted from the main graph. No site may be used afterwards.
  void ForgetDroppedNames();

  // Both add what `body` computes from the tensors of these names, in the model's opset.
  using BlockInputs = std::vector<std::pair<std::string, Type>>;
  using BlockBody = std::function<Value(const Values&)>;

  // Before the site's node. Returns the result's name.
  absl::StatusOr<std::string> InsertBlock(const Site& next, const BlockInputs& inputs,
                                          const BlockBody& body, const std::string& prefix);

  // At the end of the main graph. A tensor that has the name `output` is renamed. Returns the
  // result's type.
  absl::StatusOr<Type> AppendBlock(const BlockInputs& inputs, const BlockBody& body,
                                   const std::string& prefix, const std::string& output);

 private:
  struct GraphIndex {
    onnx::GraphProto* graph = nullptr;
    const onnx::GraphProto* outer = nullptr;
    std::map<std::string, onnx::TensorProto*> initializers;
    std::map<std::string, onnx::NodeProto*> producers;
  };
  struct StoredWeight {
    TensorPtr tensor;
    onnx::TensorProto* proto = nullptr;  // Or else:
    onnx::AttributeProto* list = nullptr;
  };

  absl::StatusOr<std::pair<std::string, Type>> AddBlock(
      const BlockInputs& inputs, const BlockBody& body, const std::string& prefix,
      const std::function<onnx::NodeProto&()>& new_node);
  void IndexGraph(onnx::GraphProto& graph, const onnx::GraphProto* outer);
  void IndexValue(const GraphIndex& graph, const std::string& name, Value value);
  std::string UnusedName(const std::string& wanted);
  void ListAsInput(const std::string& name, const Type& type);

  ModelFile::Ptr file_;
  Arena arena_;
  ImportedModel imported_;
  std::map<const onnx::GraphProto*, GraphIndex> graphs_;
  std::set<std::string> taken_names_;
  std::multimap<const ValueDef*, std::pair<const GraphIndex*, std::string>> names_;
  std::map<std::string, std::vector<StoredWeight>> weights_;
  Values attribute_weights_;  // Import reports them just before the outputs of their node.
  NewElements replaced_;
};

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_EDITOR_H_
