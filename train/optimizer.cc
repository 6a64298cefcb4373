#include "train/optimizer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/dim.h"
#include "onnxgrad/runtime.h"

namespace onnxgrad::train {
namespace {

constexpr float kDefaultLearningRate = 0.001F;

// Not every checkpoint has these, and each may start at zero at any step.
bool IsOptionalState(const std::string& name) {
  return name == kRemainderState || name == kLossScaleState;
}

// onnxruntime-training saves these for its SGD, which has no state.
bool IsZeroMomentum(const Buffers& held) {
  if (held.size() != 1 || !held.contains("momentum")) return false;
  return held.at("momentum").view().bytes.find_first_not_of('\0') == std::string_view::npos;
}

// What the optimizer model keeps for one parameter: `held` where that fits, or zeros at the start.
absl::StatusOr<Buffers> StateFor(const std::string& parameter, Buffers held,
                                 const std::vector<const PortInfo*>& wanted, int64_t steps) {
  if (wanted.empty() && IsZeroMomentum(held)) held.clear();
  const bool is_fresh = held.empty() && steps == 0;
  bool fits = true;
  Buffers state;
  for (const PortInfo* port : wanted) {
    if (const auto found = held.extract(port->state)) {
      fits &= Fits(found.mapped().type(), port->type);
      state[port->state] = found.mapped();
    } else {
      fits &= is_fresh || IsOptionalState(port->state);
      ASSIGN_OR_RETURN(state[port->state], Zeros(port->type.dtype, *StaticDims(port->type.shape)));
    }
  }
  std::erase_if(held, [](const auto& entry) { return IsOptionalState(entry.first); });
  if (fits && held.empty()) return state;
  return Refusal(
      "the checkpoint's state for ", Quote(parameter), " is that of another optimizer. ",
      "To change optimizers, save the checkpoint without optimizer state, and load that.");
}

absl::Status Stray(const std::string& name) {
  return Refusal("the optimizer model is not the one for this training model: only one of the two ",
                 "has ", Quote(name), ". Copy or generate the whole set again.");
}

}  // namespace

bool AllFinite(const Buffers& buffers) {
  return std::ranges::all_of(buffers,
                             [](const auto& entry) { return HasFiniteNorm(entry.second); });
}

double Schedule::RateAfter(int64_t steps) const {
  const auto ratio = [](int64_t a, int64_t b) { return static_cast<double>(a) / b; };
  if (steps < warmup_steps) return peak * ratio(steps, warmup_steps);
  const double left = ratio(std::max<int64_t>(0, total_steps - steps),
                            std::max<int64_t>(1, total_steps - warmup_steps));
  return peak * (decay == Decay::kLinear ? left : (1 - std::cos(std::numbers::pi * left)) / 2);
}

absl::StatusOr<Optimizer> Optimizer::Create(Model model, State& state, const Buffers& gradients,
                                            const std::optional<LossScale>& loss_scale) {
  const OptimizerProgress progress =
      state.progress.value_or(OptimizerProgress{0, kDefaultLearningRate});
  const Manifest::ModelInfo& info = model.info();
  for (const auto* ports : {&info.inputs, &info.outputs}) {
    if (const auto others = AppPorts(*ports); !others.empty()) return Stray(others[0]->name);
  }
  std::map<std::string, std::vector<const PortInfo*>> wanted;  // For each updated parameter.
  for (const PortInfo& port : info.outputs) {
    if (port.role == Role::kNextParameter) wanted.try_emplace(port.of);
    if (port.role == Role::kNextOptimizerState) wanted[port.of].push_back(&port);
  }
  std::map<std::string, Buffers> states;
  for (const auto& [name, gradient] : gradients) {
    if (!wanted.contains(name)) return Stray(name);
    ASSIGN_OR_RETURN(states[name], StateFor(name, state.parameters.at(name).optimizer_state,
                                            wanted[name], progress.step));
  }

  if (loss_scale) {
    Buffer& held = states[loss_scale->first][kLossScaleState];
    if (held.size != loss_scale->second.size) return Stray(kLossScaleState);
    Copy(held, loss_scale->second);
    held = loss_scale->second;
  }
  const bool skips_by_itself =
      std::ranges::count(info.outputs, Role::kGradientNorm, &PortInfo::role) > 0;

  Optimizer optimizer(std::move(model), state);
  if (!skips_by_itself) optimizer.unguarded_gradients_ = gradients;
  ASSIGN_OR_RETURN(optimizer.rate_, Zeros(DType::kFloat32, {}));
  ASSIGN_OR_RETURN(optimizer.step_, Zeros(DType::kInt64, {}));
  ASSIGN_OR_RETURN(optimizer.norm_, Zeros(DType::kFloat32, {}));
  // Each result shares its input's buffer: generation checks that the model is safe in place.
  RETURN_IF_ERROR(optimizer.model_.Bind([&](const PortInfo& port) -> absl::StatusOr<Buffer> {
    using enum Role;
    if (port.role == kLearningRate) return optimizer.rate_;
    if (port.role == kStep) return optimizer.step_;
    if (port.role == kGradientNorm) return optimizer.norm_;
    if (!gradients.contains(port.of)) return Stray(port.name);
    if (port.role == kGradient) return gradients.at(port.of);
    if (port.role == kParameter || port.role == kNextParameter)
      return state.parameters.at(port.of).data;
    if (!states[port.of].contains(port.state)) return Stray(port.name);
    return states[port.of][port.state];
  }));
  for (auto& [name, buffers] : states) state.parameters.at(name).optimizer_state = buffers;
  state.progress = progress;
  return optimizer;
}

absl::Status Optimizer::Step() {
  OptimizerProgress& progress = *state_->progress;
  rate_.As<float>() = progress.learning_rate;
  step_.As<int64_t>() = progress.step + 1;
  bool is_taken = AllFinite(unguarded_gradients_);
  if (is_taken) {
    state_->is_torn = true;
    RETURN_IF_ERROR(model_.Run(nullptr, {}).status());
    state_->is_torn = false;
    is_taken = std::isfinite(norm_.As<float>());
  }
  if (is_taken) ++progress.step;
  skipped_in_a_row_ = is_taken ? 0 : skipped_in_a_row_ + 1;
  if (skipped_in_a_row_ < kMostSkippedSteps) return absl::OkStatus();
  return Refusal("the gradients of the last ", skipped_in_a_row_,
                 " steps were not finite, so those ",
                 "changed nothing. Check the data for NaN, and for labels or tokens out of range; ",
                 "or go on from an earlier checkpoint with a lower learning rate or --loss-scale.");
}

absl::Status Optimizer::SetLearningRate(double rate) {
  if (!(std::abs(rate) <= std::numeric_limits<float>::max()))
    return BadOption("the learning rate must be finite, not ", rate, ".");
  state_->progress->learning_rate = static_cast<float>(rate);
  return absl::OkStatus();
}

}  // namespace onnxgrad::train
