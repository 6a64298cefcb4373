// Runs the optimizer model on a state's parameters, and sets its learning rate.

#ifndef ONNXGRAD_TRAIN_OPTIMIZER_H_
#define ONNXGRAD_TRAIN_OPTIMIZER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "train/model.h"
#include "train/state.h"

namespace onnxgrad::train {

// By the names of the parameters that they belong to.
using Buffers = std::map<std::string, Buffer>;
bool AllFinite(const Buffers& buffers);

// The state of a dynamic loss scale, which the training model reads, and the parameter that it is
// saved with.
using LossScale = std::pair<std::string, Buffer>;

struct Schedule {
  enum class Decay : uint8_t { kLinear, kCosine };

  double RateAfter(int64_t steps) const;

  Decay decay = Decay::kLinear;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  double peak = 0;
};

class Optimizer {
 public:
  // Goes on from the state's own optimizer state, and adds what that lacks. If it fails, the state
  // is as it was. The state must have a parameter for each gradient, and outlive the result.
  static absl::StatusOr<Optimizer> Create(Model model, State& state, const Buffers& gradients,
                                          const std::optional<LossScale>& loss_scale);

  // Skips gradients that are not finite, and fails after a run of such steps.
  absl::Status Step();
  absl::Status SetLearningRate(double rate);
  float learning_rate() const { return state_->progress->learning_rate; }

 private:
  Optimizer(Model model, State& state) : model_(std::move(model)), state_(&state) {}

  Model model_;
  State* state_;
  Buffer rate_;
  Buffer step_;
  Buffer norm_;  // Stays 0 unless the model skips steps whose gradients are not finite.
  Buffers unguarded_gradients_;  // Empty if it does.
  int skipped_in_a_row_ = 0;
};

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_OPTIMIZER_H_
