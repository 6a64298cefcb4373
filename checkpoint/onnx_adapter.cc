#include "checkpoint/onnx_adapter.h"

#include "base/limits.h"
#include "base/status.h"
#include "onnx_adapter_generated.h"

namespace onnxgrad {

absl::StatusOr<Pieces> WriteOnnxAdapter(const std::vector<StoredTensor>& tensors) {
  flatbuffers::FlatBufferBuilder builder;
  std::vector<flatbuffers::Offset<wire::Override>> overrides;
  for (const StoredTensor& stored : tensors) {
    const Tensor& tensor = *stored.tensor;
    if (builder.GetSize() + tensor.data.size() > kMaxInlineWeightBytes) {
      return OverLimit("an .onnx_adapter file cannot hold over ", ByteCount(kMaxInlineWeightBytes),
                       ". Export the whole model.");
    }
    ASSIGN_OR_RETURN(const std::string bytes, tensor.data.Read());
    const auto name = builder.CreateString(stored.name);
    const auto dims = builder.CreateVector(tensor.dims);
    builder.ForceVectorAlignment(bytes.size(), 1, sizeof(uint64_t));
    const auto data =
        builder.CreateVector(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
    overrides.push_back(
        wire::CreateOverride(builder, name, dims, static_cast<int32_t>(tensor.dtype), data));
  }
  wire::FinishAdapterFileBuffer(
      builder, wire::CreateAdapterFileDirect(builder, /*format_version=*/1, 0, 0, &overrides));
  Pieces file;
  file.Append(
      std::string(reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()));
  return file;
}

}  // namespace onnxgrad
