#include "train/session.h"

#include <cmath>
#include <set>

#include "base/dim.h"
#include "base/dtype.h"

namespace onnxgrad::train {
namespace {

absl::Status Misfit(const auto&... cause) {
  return Refusal("the checkpoint does not fit the model: ", cause...,
                 ". Load one of these artifacts. For a warm start, give train-artifacts "
                 "--load-from, or update the parameters one by one.");
}

// Zeros for each of the model's outputs that has this role.
absl::StatusOr<Buffers> ZerosFor(const Model& model, Role role) {
  Buffers buffers;
  for (const PortInfo& port : model.info().outputs) {
    if (port.role != role) continue;
    ASSIGN_OR_RETURN(buffers[port.of], Zeros(port.type.dtype, *StaticDims(port.type.shape)));
  }
  return buffers;
}

}  // namespace

absl::Status Session::Open(const OrtSessionOptions* options) {
  const OrtApi& api = runtime_.api();
  ASSIGN_OR_RETURN(options_, runtime_.OptionsFrom(options, files_.manifest().recompute));
  RETURN_IF_ERROR(files_.OfferWeights(runtime_, options_.get()));
  ASSIGN_OR_RETURN(run_options_, runtime_.Make(api.ReleaseRunOptions, api.CreateRunOptions));

  ASSIGN_OR_RETURN(training_, OpenModel("training"));
  std::set<std::string> used;
  for (const PortInfo& port : training_->info().inputs) {
    if (IsStored(port.role)) used.insert(port.name);
    if (port.role != Role::kOptimizerState) continue;
    ASSIGN_OR_RETURN(const Buffer state, Zeros(DType::kFloat32, {}));
    loss_scale_ = {port.of, state};
  }
  ASSIGN_OR_RETURN(gradients_, ZerosFor(*training_, Role::kGradient));
  ASSIGN_OR_RETURN(next_statistics_, ZerosFor(*training_, Role::kNextStatistic));
  RETURN_IF_ERROR(BindTraining(gradients_));
  RETURN_IF_ERROR(CheckFit(used));
  if (files_.Has("optimizer")) {
    ASSIGN_OR_RETURN(Model model, OpenModel("optimizer"));
    ASSIGN_OR_RETURN(optimizer_,
                     Optimizer::Create(std::move(model), *state_, gradients_, loss_scale_));
  }

  if (!training_->origin().empty()) state_->origin = training_->origin();
  // The model has the last word: a checkpoint from elsewhere does not say what is frozen.
  for (auto& [name, parameter] : state_->parameters) {
    parameter.trainable = gradients_.contains(name);
    parameter.is_ignored = !used.contains(name);
  }
  return absl::OkStatus();
}

absl::StatusOr<Model> Session::OpenModel(const std::string& kind) const {
  return Model::Open(runtime_, options_.get(), files_, kind);
}

// The checkpoint's tensor that the port takes, or belongs to.
absl::StatusOr<Buffer> Session::Stored(const PortInfo& port) const {
  const auto found = state_->parameters.find(port.of);
  if (found == state_->parameters.end()) return Misfit("it lacks ", Quote(port.of));
  const Buffer& data = found->second.data;
  if (port.role == Role::kGradient || Fits(data.type(), port.type)) return data;
  return Misfit("it has ", Quote(port.of), " as ", data.type(), ", not ", port.type);
}

absl::Status Session::CheckFit(const std::set<std::string>& used) {
  for (const auto& [name, parameter] : state_->parameters) {
    if (parameter.trainable && !used.contains(name))
      return Misfit("the training model has no parameter ", Quote(name));
  }
  ASSIGN_OR_RETURN(warnings_,
                   CheckOrigin(state_->View(/*with_optimizer=*/false), training_->origin(), used));
  return absl::OkStatus();
}

absl::Status Session::BindTraining(const Buffers& gradients) {
  if (bound_gradients_ == &gradients) return absl::OkStatus();
  RETURN_IF_ERROR(training_->Bind([&](const PortInfo& port) -> absl::StatusOr<Buffer> {
    if (port.role == Role::kOptimizerState && loss_scale_) return loss_scale_->second;
    ASSIGN_OR_RETURN(const Buffer stored, Stored(port));
    if (port.role == Role::kGradient) return gradients.at(port.of);
    return port.role == Role::kNextStatistic ? next_statistics_.at(port.of) : stored;
  }));
  bound_gradients_ = &gradients;
  return absl::OkStatus();
}

absl::StatusOr<Outputs> Session::TrainStep(Inputs inputs) {
  RETURN_IF_ERROR(training_->CheckInputs(inputs));
  if (!overwrites_gradients_ && addends_.empty()) {
    ASSIGN_OR_RETURN(addends_, ZerosFor(*training_, Role::kGradient));
  }
  RETURN_IF_ERROR(BindTraining(overwrites_gradients_ ? gradients_ : addends_));
  ASSIGN_OR_RETURN(Outputs outputs, Run(*training_, inputs));
  if (overwrites_gradients_) {
    remainders_.clear();
  } else {
    for (const auto& [name, addend] : addends_) Add(addend, gradients_.at(name), remainders_[name]);
  }
  if (AllFinite(next_statistics_)) {
    for (const auto& [name, next] : next_statistics_) Copy(next, state_->parameters.at(name).data);
  }
  overwrites_gradients_ = false;
  has_new_gradients_ = true;
  return outputs;
}

absl::StatusOr<Outputs> Session::Infer(const std::string& kind, Inputs inputs) {
  if (!inference_.contains(kind)) {
    ASSIGN_OR_RETURN(Model model, OpenModel(kind));
    if (model.origin() != training_->origin()) {
      return Refusal(Quote(model.info().file), " has other frozen weights or adapters than the ",
                     "training model. Copy or generate the whole set again.");
    }
    RETURN_IF_ERROR(model.Bind([this](const PortInfo& port) { return Stored(port); }));
    inference_.emplace(kind, std::move(model));
  }
  RETURN_IF_ERROR(inference_.at(kind).CheckInputs(inputs));
  return Run(inference_.at(kind), inputs);
}

absl::StatusOr<Outputs> Session::Run(const Model& model, Inputs inputs) {
  RETURN_IF_ERROR(state_->CheckWhole());
  absl::StatusOr<Outputs> outputs = model.Run(run_options_.get(), inputs);
  const std::lock_guard lock(cancel_mutex_);
  // A request that came too late for this step stays for the next.
  if (outputs.ok() || !is_cancelled_) return outputs;
  is_cancelled_ = false;
  RETURN_IF_ERROR(runtime_.Check(runtime_.api().RunOptionsUnsetTerminate(run_options_.get())));
  return absl::CancelledError("the step was cancelled, and has changed nothing.");
}

absl::Status Session::Cancel() {
  const std::lock_guard lock(cancel_mutex_);
  is_cancelled_ = true;
  return runtime_.Check(runtime_.api().RunOptionsSetTerminate(run_options_.get()));
}

absl::Status Session::OptimizerStep(double gradient_scale) {
  RETURN_IF_ERROR(optimizer().status());
  RETURN_IF_ERROR(state_->CheckWhole());
  if (!std::isfinite(gradient_scale))
    return BadOption("grad_scale must be finite, not ", gradient_scale, ".");
  if (!has_new_gradients_) {
    return Refusal("OptimizerStep has no new gradients. Call TrainStep, OptimizerStep and ",
                   "LazyResetGrad in this order.");
  }
  has_new_gradients_ = false;
  if (gradient_scale != 1) {
    for (const auto& [name, gradient] : gradients_)
      Scale(gradient_scale, gradient, remainders_[name]);
  }
  return optimizer_->Step();
}

absl::StatusOr<const Buffer*> Session::Gradient(const std::string& name) const {
  RETURN_IF_ERROR(state_->Find(name).status());
  if (!gradients_.contains(name))
    return UnknownName(Quote(name), " does not train, so it has no gradient.");
  if (overwrites_gradients_) return Refusal("there are no gradients. Call TrainStep first.");
  return &gradients_.at(name);
}

absl::StatusOr<Optimizer*> Session::optimizer() {
  if (optimizer_) return &*optimizer_;
  ASSIGN_OR_RETURN(const Manifest::ModelInfo* info, files_.Find("optimizer"));
  return Refusal("the session was made without ", Quote(info->file), ". Give that buffer too.");
}

absl::Status Session::RegisterSchedule(const Schedule& schedule) {
  RETURN_IF_ERROR(optimizer().status());
  if (schedule.warmup_steps < 0 || schedule.total_steps < 0)
    return BadOption("warmup_step_count and total_step_count cannot be negative.");
  RETURN_IF_ERROR(optimizer_->SetLearningRate(schedule.peak));  // Refuses what is not finite.
  schedule_ = schedule;
  return SchedulerStep();
}

absl::Status Session::SchedulerStep() {
  if (!schedule_)
    return Refusal("SchedulerStep has no schedule. Call RegisterLinearLRScheduler first.");
  return optimizer_->SetLearningRate(schedule_->RateAfter(state_->progress->step));
}

std::vector<Buffer> Session::Parameters(bool trainable_only) const {
  std::vector<Buffer> chosen;
  for (const PortInfo& port : training_->info().inputs) {
    if (IsStored(port.role) && (!trainable_only || gradients_.contains(port.of)))
      chosen.push_back(state_->parameters.at(port.of).data);
  }
  return chosen;
}

int64_t Session::ParametersSize(bool trainable_only) const {
  int64_t size = 0;
  for (const Buffer& parameter : Parameters(trainable_only)) size += parameter.count();
  return size;
}

absl::StatusOr<DType> Session::ParametersType(bool trainable_only) const {
  std::set<DType> types;
  for (const Buffer& parameter : Parameters(trainable_only)) types.insert(parameter.dtype);
  if (types.size() <= 1) return types.empty() ? DType::kFloat32 : *types.begin();
  return Refusal("one buffer cannot hold parameters of ", *types.begin(), " and of ",
                 *types.rbegin(), ". Use GetParameter and UpdateParameter.");
}

absl::Status Session::ForEachPart(const Buffer& flat, bool trainable_only,
                                  void (*copy)(const Buffer&, const Buffer&)) const {
  ASSIGN_OR_RETURN(const DType dtype, ParametersType(trainable_only));
  if (const int64_t size = ParametersSize(trainable_only);
      flat.dtype != dtype || flat.count() != size) {
    return BadOption("the buffer for ", trainable_only ? "the trainable" : "all",
                     " parameters must be ", dtype, "[", size, "], but is ", flat.type(), ".");
  }
  char* next = flat.data;
  for (const Buffer& parameter : Parameters(trainable_only)) {
    copy(parameter, {dtype, parameter.dims, next, parameter.size});
    next += parameter.size;
  }
  return absl::OkStatus();
}

}  // namespace onnxgrad::train
