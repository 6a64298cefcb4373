// The two checkpoint formats. Tensors stay byte ranges in both directions.

#ifndef ONNXGRAD_ARTIFACTS_CHECKPOINT_H_
#define ONNXGRAD_ARTIFACTS_CHECKPOINT_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ir/bytes.h"
#include "ir/tensor.h"

namespace onnxgrad {

struct StoredTensor {
  std::string name;
  TensorPtr tensor;
  bool trainable = true;
};

struct Checkpoint {
  std::vector<StoredTensor> tensors;
  bool nominal = false;  // Names and element types only. The `ort` format alone has this.
};

// ONNX Runtime's format: one FlatBuffer, and above 1800 MiB a second file, "<name>.data".
struct OrtCheckpointFiles {
  Pieces main;
  std::optional<Pieces> data;
};

// Whether ONNX Runtime loads a checkpoint that holds this type.
bool OrtCheckpointHolds(DType dtype);

absl::StatusOr<OrtCheckpointFiles> WriteOrtCheckpoint(const Checkpoint& checkpoint);
absl::StatusOr<Checkpoint> ReadOrtCheckpoint(const Bytes& main, const std::optional<Bytes>& data);

absl::StatusOr<Pieces> WriteSafetensors(const Checkpoint& checkpoint);
absl::StatusOr<Checkpoint> ReadSafetensors(const Bytes& file);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_CHECKPOINT_H_
