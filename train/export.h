// The tuned model, from a state and the export plan of its set.

#ifndef ONNXGRAD_TRAIN_EXPORT_H_
#define ONNXGRAD_TRAIN_EXPORT_H_

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/export_plan.h"
#include "train/state.h"

namespace onnxgrad::train {

// The files of a model named `name`, which comes last. They borrow the state's buffers.
absl::StatusOr<std::vector<OutputFile>> TunedModelFiles(const State& state,
                                                        const Manifest& manifest,
                                                        const SetFileReader& read_file,
                                                        const std::string& name);

// Writes those files whole or not at all. Refuses to replace any of `inputs`.
absl::Status WriteTunedModel(const State& state, const Manifest& manifest,
                             const SetFileReader& read_file, std::filesystem::path output,
                             const std::vector<std::filesystem::path>& inputs);

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_EXPORT_H_
