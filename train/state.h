// All that a checkpoint holds, in memory that sessions train in place.

#ifndef ONNXGRAD_TRAIN_STATE_H_
#define ONNXGRAD_TRAIN_STATE_H_

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint_file.h"
#include "train/buffer.h"

namespace onnxgrad::train {

struct Parameter {
  Buffer data;
  bool trainable = true;
  bool is_ignored = false;  // Whether the latest session's model holds it as a fixed weight.
  std::map<std::string, Buffer> optimizer_state;
};

struct State {
  absl::Status Read(const absl::StatusOr<CheckpointFile>& file);
  absl::Status Save(const std::filesystem::path& path, bool with_optimizer) const;

  // It borrows the buffers.
  CheckpointState View(bool with_optimizer) const;

  absl::StatusOr<Parameter*> Find(const std::string& name);
  absl::Status Update(const std::string& name, const Buffer& value);

  // Fails once an update has stopped halfway.
  absl::Status CheckWhole() const;

  std::mutex mutex;                // The C interface holds it during each call.
  std::vector<std::string> names;  // In the checkpoint's order.
  std::map<std::string, Parameter> parameters;
  std::optional<OptimizerProgress> progress;
  Properties properties;
  std::string origin;
  bool is_torn = false;
};

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_STATE_H_
