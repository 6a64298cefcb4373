#include "train/state.h"

#include <cmath>

#include "base/status.h"

namespace onnxgrad::train {

absl::Status State::Read(const absl::StatusOr<CheckpointFile>& file) {
  constexpr int64_t kMostSteps = int64_t{1} << 53U;
  RETURN_IF_ERROR(file.status());
  const Checkpoint& checkpoint = file->content;
  if (checkpoint.nominal)
    return Refusal("the checkpoint is nominal, so it holds no values. Load a full one.");
  progress = checkpoint.optimizer;
  if (progress && (progress->step < 0 || progress->step > kMostSteps ||
                   !std::isfinite(progress->learning_rate))) {
    return BadFile("the checkpoint is damaged: it has taken ", progress->step,
                   " steps, at the learning rate ", progress->learning_rate,
                   ". Copy or save it again.");
  }
  properties = checkpoint.properties;
  origin = checkpoint.origin;
  for (const StoredTensor& stored : checkpoint.tensors) {
    Parameter& parameter = parameters[names.emplace_back(stored.name)];
    parameter.trainable = stored.trainable;
    ASSIGN_OR_RETURN(parameter.data, ReadIntoBuffer(*stored.tensor));
    auto tensor = stored.optimizer_state.begin();
    for (const std::string& name : StateNames(stored)) {
      ASSIGN_OR_RETURN(parameter.optimizer_state[name], ReadIntoBuffer(**tensor++));
    }
  }
  return absl::OkStatus();
}

absl::Status State::Save(const std::filesystem::path& path, bool with_optimizer) const {
  RETURN_IF_ERROR(CheckWhole());
  return SaveCheckpoint(View(with_optimizer), path);
}

CheckpointState State::View(bool with_optimizer) const {
  CheckpointState view{.format = CheckpointFormat::kSafetensors,
                       .optimizer = with_optimizer ? progress : std::nullopt,
                       .properties = properties,
                       .origin = origin};
  for (const std::string& name : names) {
    const Parameter& parameter = parameters.at(name);
    CheckpointParameter& stored = view.parameters.emplace_back(
        CheckpointParameter{name, parameter.data.view(), parameter.trainable});
    if (!view.optimizer || !parameter.trainable) continue;
    for (const auto& [state_name, buffer] : parameter.optimizer_state) {
      stored.state_names.push_back(state_name);
      stored.optimizer_state.push_back(buffer.view());
    }
  }
  return view;
}

absl::StatusOr<Parameter*> State::Find(const std::string& name) {
  if (const auto found = parameters.find(name); found != parameters.end()) return &found->second;
  return UnknownName("the checkpoint has no parameter ", Quote(name), ".", DidYouMean(name, names));
}

absl::Status State::Update(const std::string& name, const Buffer& value) {
  ASSIGN_OR_RETURN(const Parameter* parameter, Find(name));
  if (parameter->is_ignored) {
    return Refusal("the session's model holds ", Quote(name), " as a fixed weight, so a new value ",
                   "would have no effect. Generate the artifacts with it in --requires-grad.");
  }
  if (!Fits(value.type(), parameter->data.type())) {
    return BadOption(Quote(name), " is ", parameter->data.type(), ", so it cannot take ",
                     value.type(), ".");
  }
  Copy(value, parameter->data);
  return absl::OkStatus();
}

absl::Status State::CheckWhole() const {
  if (!is_torn) return absl::OkStatus();
  return Refusal("an optimizer step has failed halfway, and left some parameters updated and ",
                 "others not. Load the last checkpoint.");
}

}  // namespace onnxgrad::train
