// The two checkpoint formats. Tensors stay byte ranges in both directions.

#ifndef ONNXGRAD_ARTIFACTS_CHECKPOINT_H_
#define ONNXGRAD_ARTIFACTS_CHECKPOINT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ir/bytes.h"
#include "ir/tensor.h"
#include "onnxgrad/checkpoint.h"

namespace onnxgrad {

struct StoredTensor {
  std::string name;
  TensorPtr tensor;
  bool trainable = true;
  std::vector<TensorPtr> optimizer_state;
};

struct Checkpoint {
  std::vector<StoredTensor> tensors;
  bool nominal = false;  // Names and element types only. The `ort` format alone has this.
  std::optional<OptimizerProgress> optimizer;
  Properties properties;
};

// AdamW's two moments.
inline constexpr size_t kMostOptimizerState = 2;

// Says what keeps these tensors from being a checkpoint in a format that `holds` certain types.
std::optional<std::string> CheckTensors(const Checkpoint& checkpoint, bool (*holds)(DType));

// ONNX Runtime's format: one FlatBuffer, and from 1800 MiB on a second file, "<name>.data".
struct OrtCheckpointFiles {
  Pieces main;
  std::optional<Pieces> data;
};

// The runtime's own threshold: it rounds the total up to a MiB before comparing with 1800.
inline constexpr uint64_t kOrtInlineLimit = uint64_t{1799} << 20U;

// Whether ONNX Runtime loads a checkpoint that holds this type.
bool OrtCheckpointHolds(DType dtype);

absl::StatusOr<OrtCheckpointFiles> WriteOrtCheckpoint(const Checkpoint& checkpoint,
                                                      uint64_t inline_limit = kOrtInlineLimit);

// The trainable tensors come first.
absl::StatusOr<Checkpoint> ReadOrtCheckpoint(const Bytes& main, const std::optional<Bytes>& data);

// Whether the file starts as one of this format does.
bool IsSafetensors(const Bytes& file);

// Tensors of wider types come first, which aligns each to its element size.
absl::StatusOr<Pieces> WriteSafetensors(const Checkpoint& checkpoint);

// The tensors are in the order of their data.
absl::StatusOr<Checkpoint> ReadSafetensors(const Bytes& file);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_CHECKPOINT_H_
