// Turns a list of outputs into an ONNX file: orders the nodes, settles all names, places weights.

#ifndef ONNXGRAD_IR_SAVE_H_
#define ONNXGRAD_IR_SAVE_H_

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/graph.h"

namespace onnxgrad {

// An input or output of a model.
struct Port {
  std::string name;
  Value value;
  Type type;  // As declared, which may name dims in the user's way.
  std::string role;
  std::string subject;  // The parameter that a gradient, buffer or state belongs to.
};
using Ports = std::vector<Port>;

Port MakePort(std::string name, Value value, std::string role, std::string subject = "");
Values ValuesOf(const Ports& ports);

struct Model {
  std::string name;
  Ports inputs;  // A weight that is listed here is no initializer.
  Ports outputs;
  Ports kept;  // Computed although they are no outputs, under their name if they have one.

  Values roots() const;
  void SetRoots(const Values& roots);
};

// The external data file that all models of an artifact set share.
class SharedWeights {
 public:
  // Tensors of up to `inline_limit` bytes stay in the models.
  SharedWeights(std::string file_name, uint64_t inline_limit)
      : file_name_(std::move(file_name)), inline_limit_(inline_limit) {}

  bool Takes(const Tensor& tensor) const { return tensor.data.size() > inline_limit_; }

  // Tensors that lie in `file`, which the models reach as `location`, are not copied.
  void LeaveInPlace(const std::filesystem::path& file, std::string location);
  // Those of these files that a model refers to.
  const std::set<std::filesystem::path>& referenced() const { return referenced_; }

  struct Location {
    std::string file;
    uint64_t offset = 0;
  };
  // Appends the tensor to the shared file the first time, unless it is left in place.
  Location Place(const TensorPtr& tensor);

  const std::string& file_name() const { return file_name_; }
  const Pieces& content() const { return content_; }

 private:
  std::string file_name_;
  uint64_t inline_limit_;
  absl::flat_hash_map<TensorPtr, uint64_t> offsets_;
  Pieces content_;
  std::map<std::filesystem::path, std::string> in_place_;
  std::set<std::filesystem::path> referenced_;
};

struct SaveOptions {
  int opset = 0;
  std::map<std::string, std::string> metadata;
};

struct SavedModel {
  Pieces content;
  int ir_version = 0;
};

// The weights and constants that the model holds as initializers.
Values Initializers(const Model& model);

absl::StatusOr<SavedModel> SaveModel(const Model& model, const SaveOptions& options,
                                     SharedWeights& weights);

}  // namespace onnxgrad

#endif  // ONNXGRAD_IR_SAVE_H_
