// Whatever a reader accepts must be readable in full, and survive being written and read again.

#include <map>
#include <tuple>

#include "base/status.h"
#include "checkpoint/checkpoint.h"
#include "tests/fuzz/targets.h"

namespace onnxgrad {
namespace {

using Content = std::map<std::string, std::tuple<DType, Ints, std::string, bool>>;

absl::StatusOr<Content> ContentOf(const Checkpoint& checkpoint) {
  Content content;
  for (const StoredTensor& stored : checkpoint.tensors) {
    const Tensor& tensor = *stored.tensor;
    ASSIGN_OR_RETURN(const std::string data, tensor.data.Read());
    content[stored.name] = {tensor.dtype, tensor.dims, data, stored.trainable};
  }
  return content;
}

absl::Status CheckEqual(const Checkpoint& a, const Checkpoint& b) {
  ASSIGN_OR_RETURN(const Content before, ContentOf(a));
  ASSIGN_OR_RETURN(const Content after, ContentOf(b));
  if (before == after && a.nominal == b.nominal) return absl::OkStatus();
  return absl::InternalError("the checkpoint changed on being written and read again");
}

}  // namespace

absl::Status FuzzOrtCheckpoint(const std::string& input) {
  const Bytes bytes(input);
  // The input doubles as its own data file, and its length chooses between the cases.
  const auto data_file = input.size() % 4 == 3 ? std::nullopt : std::optional(bytes);
  const absl::StatusOr<Checkpoint> read = ReadOrtCheckpoint(bytes, data_file);
  if (!read.ok()) return absl::OkStatus();
  for (const uint64_t inline_limit : {uint64_t{0}, kOrtInlineLimit}) {
    ASSIGN_OR_RETURN(const OrtCheckpointFiles files, WriteOrtCheckpoint(*read, inline_limit));
    ASSIGN_OR_RETURN(const std::string main, files.main.Read());
    ASSIGN_OR_RETURN(const std::string data, files.data.value_or(Pieces()).Read());
    ASSIGN_OR_RETURN(const Checkpoint again, ReadOrtCheckpoint(Bytes(main), Bytes(data)));
    RETURN_IF_ERROR(CheckEqual(*read, again));
  }
  return absl::OkStatus();
}

absl::Status FuzzSafetensors(const std::string& input) {
  const absl::StatusOr<Checkpoint> read = ReadSafetensors(Bytes(WithHeaderSize(input)));
  if (!read.ok()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Pieces pieces, WriteSafetensors(*read));
  ASSIGN_OR_RETURN(const std::string written, pieces.Read());
  ASSIGN_OR_RETURN(const Checkpoint again, ReadSafetensors(Bytes(written)));
  return CheckEqual(*read, again);
}

}  // namespace onnxgrad
