#include "base/dtype.h"
#include "base/limits.h"
#include "base/status.h"
#include "onnx_io/model_file.h"
#include "tests/cpp/test_folder.h"
#include "tests/fuzz/model_parts.h"
#include "tests/fuzz/targets.h"

namespace onnxgrad {
namespace {

// `whole` is the same tensor as protobuf's own parser reads it, or null.
absl::Status CheckTensor(const Tensor& tensor, const onnx::TensorProto* whole) {
  if (tensor.serialized_elements) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string data, tensor.data.Read());
  if (ByteSize(tensor.dtype, tensor.dims) != data.size()) {
    return absl::InternalError("a tensor's data does not fit its dims");
  }
  if (whole != nullptr && whole->has_raw_data() && whole->raw_data() != data &&
      whole->data_location() != onnx::TensorProto::EXTERNAL) {
    return absl::InternalError("a tensor's data is not what protobuf reads");
  }
  if (!IsNumeric(tensor.dtype)) return absl::OkStatus();
  return ReadElements(tensor, kMaxTrackedElements).status();
}

}  // namespace

absl::Status FuzzModelLoader(const std::string& input) {
  static const TestFolder kFolder;
  static const std::filesystem::path kData = kFolder.Write("weights", std::string(256, 'w'));
  const std::filesystem::path path = kFolder.Write("model.onnx", input);
  const absl::StatusOr<ModelFile::Ptr> opened = ModelFile::OpenBinaryOrText(path);
  if (!opened.ok()) return absl::OkStatus();
  ModelFile& file = **opened;

  onnx::ModelProto whole;
  if (!whole.ParseFromString(input)) whole.Clear();
  const auto expected = ModelParts(whole).tensors;
  const auto found = ModelParts(file.mutable_proto()).tensors;
  if (!expected.empty() && expected.size() != found.size()) {
    return absl::InternalError("the tensors are not those that protobuf reads");
  }
  for (size_t i = 0; i < found.size(); ++i) {
    const absl::StatusOr<TensorPtr> tensor = file.Locate(*found[i], found[i]->name());
    if (tensor.ok())
      RETURN_IF_ERROR(CheckTensor(**tensor, expected.empty() ? nullptr : expected[i]));
  }
  for (const std::filesystem::path& read : file.paths()) {
    if (read != path && read != kData) return absl::InternalError(Text("read ", Quote(read)));
  }
  return absl::OkStatus();
}

}  // namespace onnxgrad
