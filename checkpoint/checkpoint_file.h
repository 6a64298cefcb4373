// Checkpoints of either format, between files, byte ranges and memory.

#ifndef ONNXGRAD_CHECKPOINT_CHECKPOINT_FILE_H_
#define ONNXGRAD_CHECKPOINT_CHECKPOINT_FILE_H_

#include <filesystem>

#include "checkpoint/checkpoint.h"

namespace onnxgrad {

struct CheckpointFile {
  CheckpointFormat format = CheckpointFormat::kOrt;
  Checkpoint content;
};

// The tensors stay on disk.
absl::StatusOr<CheckpointFile> OpenCheckpoint(const std::filesystem::path& path);

// The same for a file's content. A large checkpoint of format `ort` has a second file.
absl::StatusOr<CheckpointFile> ReadCheckpoint(const Bytes& main,
                                              const std::filesystem::path& data_path = {});

// `state` must outlive the result.
Checkpoint ViewOf(const CheckpointState& state);

}  // namespace onnxgrad

#endif  // ONNXGRAD_CHECKPOINT_CHECKPOINT_FILE_H_
