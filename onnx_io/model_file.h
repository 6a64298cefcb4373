// An ONNX model as it lies on disk or in memory, with access to its weights.

#ifndef ONNXGRAD_ONNX_IO_MODEL_FILE_H_
#define ONNXGRAD_ONNX_IO_MODEL_FILE_H_

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "onnx/onnx_pb.h"

namespace onnxgrad {

class ModelFile {
 public:
  using Ptr = std::shared_ptr<ModelFile>;

  // Large weights stay on disk.
  static absl::StatusOr<Ptr> Open(const std::filesystem::path& path);
  // External data is sought beside `origin`, the file that the model stems from, if any.
  static absl::StatusOr<Ptr> FromBytes(std::string model, const std::filesystem::path& origin = {});

  // For small helper models, which may also be in ONNX's text format.
  static absl::StatusOr<Ptr> OpenBinaryOrText(const std::filesystem::path& path);

  // For a caller that writes the model back: `proto` keeps its inline weights. External data that
  // is not found in `directory` is no error, but gives tensors without data.
  static absl::StatusOr<Ptr> ForAnnotation(std::string model, std::filesystem::path directory);

  const onnx::ModelProto& proto() const { return proto_; }
  onnx::ModelProto& mutable_proto() { return proto_; }

  // Its metadata_props.
  std::map<std::string, std::string> metadata() const;

  // What to call it in messages.
  const std::string& label() const { return label_; }

  // Checks a tensor of this model and locates its data, without reading it.
  absl::StatusOr<TensorPtr> Locate(const onnx::TensorProto& tensor, const std::string& name);

  // The model's own file, and the data files located so far.
  std::vector<std::filesystem::path> paths() const;
  // The data files alone, with links resolved.
  std::vector<std::filesystem::path> data_paths() const;

 private:
  absl::Status Parse(const Bytes& bytes);
  absl::StatusOr<Bytes> DataFile(const std::string& location);
  absl::StatusOr<Bytes> ExternalData(const onnx::TensorProto& tensor, uint64_t size);

  onnx::ModelProto proto_;
  std::string label_ = "the model";
  std::filesystem::path path_;
  std::filesystem::path directory_;  // Empty if the model came without one.
  bool data_is_optional_ = false;
  std::vector<Bytes> skipped_;
  std::map<std::string, Bytes> data_files_;
};

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_MODEL_FILE_H_
