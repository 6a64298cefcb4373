// Trains a state with the models of one set. onnxgrad/train.h says what each call does.

#ifndef ONNXGRAD_TRAIN_SESSION_H_
#define ONNXGRAD_TRAIN_SESSION_H_

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "train/optimizer.h"

namespace onnxgrad::train {

// The caller holds the state's mutex during each call but Cancel.
class Session {
 public:
  Session(Runtime runtime, std::shared_ptr<State> state, SetFiles files)
      : runtime_(std::move(runtime)), state_(std::move(state)), files_(std::move(files)) {}

  // Comes first. If it fails, the state is as it was.
  absl::Status Open(const OrtSessionOptions* options);

  State& state() const { return *state_; }
  const SetFiles& files() const { return files_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  absl::StatusOr<Outputs> TrainStep(Inputs inputs);
  absl::StatusOr<Outputs> Infer(const std::string& kind, Inputs inputs);  // "eval" or "prediction".
  absl::Status Cancel();

  absl::Status OptimizerStep(double gradient_scale);
  void LazyResetGrad() { overwrites_gradients_ = true, has_new_gradients_ = false; }
  absl::StatusOr<const Buffer*> Gradient(const std::string& name) const;

  absl::StatusOr<Optimizer*> optimizer();
  absl::Status RegisterSchedule(const Schedule& schedule);
  absl::Status SchedulerStep();

  // In the order of the training model's inputs.
  std::vector<Buffer> Parameters(bool trainable_only) const;
  int64_t ParametersSize(bool trainable_only) const;
  absl::StatusOr<DType> ParametersType(bool trainable_only) const;

  // Calls `copy` with each parameter and its part of `flat`.
  absl::Status ForEachPart(const Buffer& flat, bool trainable_only,
                           void (*copy)(const Buffer& parameter, const Buffer& part)) const;

 private:
  absl::StatusOr<Model> OpenModel(const std::string& kind) const;
  absl::StatusOr<Buffer> Stored(const PortInfo& port) const;
  absl::Status CheckFit(const std::set<std::string>& used);
  absl::Status BindTraining(const Buffers& gradients);
  absl::StatusOr<Outputs> Run(const Model& model, Inputs inputs);

  Runtime runtime_;
  std::shared_ptr<State> state_;
  SetFiles files_;
  Owned<OrtSessionOptions> options_{nullptr, nullptr};
  std::vector<std::string> warnings_;

  std::optional<Model> training_;
  std::map<std::string, Model> inference_;  // Only those who use one pay for its session.
  std::optional<Optimizer> optimizer_;
  std::optional<Schedule> schedule_;
  std::optional<LossScale> loss_scale_;

  Buffers gradients_;
  Buffers addends_;          // A second set, for the steps that add to the first.
  Buffers next_statistics_;  // A step may still read a statistic while it writes the next.
  std::map<std::string, Remainders> remainders_;
  const Buffers* bound_gradients_ = nullptr;
  bool overwrites_gradients_ = true;
  bool has_new_gradients_ = false;

  std::mutex cancel_mutex_;
  bool is_cancelled_ = false;
  Owned<OrtRunOptions> run_options_{nullptr, nullptr};
};

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_SESSION_H_
