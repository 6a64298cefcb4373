// Who stores, computes and reads each name of a model's file, across all its graphs.

#ifndef ONNXGRAD_PARAMETERS_REPAIRS_FILE_INDEX_H_
#define ONNXGRAD_PARAMETERS_REPAIRS_FILE_INDEX_H_

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "onnx_io/model_file.h"

namespace onnxgrad {

// The branches of an If may use the same names. The index then lists what each branch has.
class FileIndex {
 public:
  struct Stored {
    onnx::GraphProto* graph = nullptr;
    onnx::TensorProto* proto = nullptr;
  };
  struct Read {
    onnx::NodeProto* node = nullptr;
    int slot = 0;
  };

  // With `graph`, of that graph and those within it alone.
  explicit FileIndex(ModelFile& file, onnx::GraphProto* graph = nullptr);

  const onnx::ModelProto& proto() const { return file_.proto(); }
  const std::vector<onnx::NodeProto*>& nodes() const { return nodes_; }
  const std::vector<std::string>& initializer_names() const { return initializer_names_; }

  // Empty where the file has none.
  const std::vector<Stored>& Initializers(const std::string& name) const;
  const std::vector<onnx::NodeProto*>& Producers(const std::string& name) const;
  const std::vector<Read>& Readers(const std::string& name) const;

  // The initializer's elements; null if there is none, or if it is damaged.
  TensorPtr TensorOf(const std::string& name) const;
  TensorPtr FloatTensorOf(const std::string& name) const;

  // What the exporter noted under `key` about the initializer; "" if nothing.
  std::string Note(const std::string& name, const std::string& key) const;

  bool IsGraphOutput(const std::string& name) const { return graph_outputs_.contains(name); }

  // `wanted` if that name is free, and else `wanted` with another number at its end.
  std::string ReserveName(const std::string& wanted);

 private:
  ModelFile& file_;
  std::vector<onnx::NodeProto*> nodes_;
  std::vector<std::string> initializer_names_;
  absl::flat_hash_map<std::string, std::vector<Stored>> initializers_;
  absl::flat_hash_map<std::string, std::vector<onnx::NodeProto*>> producers_;
  absl::flat_hash_map<std::string, std::vector<Read>> readers_;
  absl::flat_hash_map<std::string, const onnx::ValueInfoProto*> declared_;
  absl::flat_hash_set<std::string> graph_outputs_;
  absl::flat_hash_set<std::string> taken_names_;
};

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_REPAIRS_FILE_INDEX_H_
