// Turns a list of outputs into an ONNX file: orders the nodes, settles all names, places weights.

#ifndef ONNXGRAD_ONNX_IO_SAVE_H_
#define ONNXGRAD_ONNX_IO_SAVE_H_

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/model.h"

namespace onnxgrad {

// The external data file that all models of an artifact set share.
class SharedWeights {
 public:
  // Without a file name, all tensors stay in the models.
  explicit SharedWeights(std::string file_name = "") : file_name_(std::move(file_name)) {}

  static constexpr uint64_t kLargestInline = 1024;

  bool Takes(const Tensor& tensor) const {
    return !file_name_.empty() && tensor.data.size() > kLargestInline;
  }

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
  absl::flat_hash_map<TensorPtr, uint64_t> offsets_;
  Pieces content_;
  std::map<std::filesystem::path, std::string> in_place_;
  std::set<std::filesystem::path> referenced_;
};

struct SaveOptions {
  int opset = 0;
  std::map<std::string, std::string> metadata;
  bool marks_nodes = false;  // With kLibraryNodeMark.
};

struct SavedModel {
  Pieces content;
  int ir_version = 0;
};

// Whether the model's weights are so many that it needs a data file.
bool NeedsDataFile(const Model& model);

absl::StatusOr<SavedModel> SaveModel(const Model& model, const SaveOptions& options,
                                     SharedWeights& weights);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_SAVE_H_
