// The two checkpoint formats. Tensors stay byte ranges in both directions.

#ifndef ONNXGRAD_CHECKPOINT_CHECKPOINT_H_
#define ONNXGRAD_CHECKPOINT_CHECKPOINT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/bytes.h"
#include "base/tensor.h"
#include "onnxgrad/checkpoint.h"

namespace onnxgrad {

struct StoredTensor {
  std::string name;
  TensorPtr tensor;
  bool trainable = true;
  std::vector<TensorPtr> optimizer_state;
  std::vector<std::string> state_names;  // As in CheckpointParameter. Read it with StateNames.
};

struct Checkpoint {
  std::vector<StoredTensor> tensors;
  bool nominal = false;  // Names and element types only. The `ort` format alone has this.
  std::optional<OptimizerProgress> optimizer;
  Properties properties;
  std::string origin;  // As in CheckpointState.
  // Only generation sets this, to the tensors' Fingerprint, and no save carries it over. So a file
  // in which it still matches holds no training.
  std::string untrained_mark;
};

// What that many tensors of state are called if they come without names: those of SGD or AdamW.
// Empty for any other count.
std::vector<std::string> UnnamedStateNames(size_t count);

std::vector<std::string> StateNames(const StoredTensor& stored);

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

#endif  // ONNXGRAD_CHECKPOINT_CHECKPOINT_H_
