#include "artifacts/loss_scale.h"

#include <algorithm>

#include "autograd/activity.h"
#include "base/dtype.h"
#include "optim/loss_scale.h"

namespace onnxgrad {
namespace {

// ONNX Runtime's training API has no place for a state beside the moments.
constexpr double kFixedScaleOnOrt = 1024;

bool PassesFloat16(const Rules& rules, Value loss, const Values& sources) {
  const Activity activity(rules, {loss}, sources);
  return std::ranges::any_of(activity.nodes(), [&](const Node* node) {
    return std::ranges::any_of(node->inputs, [&](Value input) {
      return input && input.dtype() == DType::kFloat16 && activity.IsActive(input);
    });
  });
}

void SkipOverflows(Optimizer& optimizer) {
  optimizer.skips_nonfinite = true;
  optimizer.settings["skip_nonfinite"] = true;
}

}  // namespace

void AdaptLossScale(Optimizer& optimizer) {
  SkipOverflows(optimizer);
  optimizer.adapts_loss_scale = true;
  optimizer.settings["dynamic_loss_scale"] = true;
}

absl::StatusOr<Value> ChooseLossScale(Generation& g) {
  constexpr double kLargestFloat16 = 65504;
  const Value loss = g.graphs.training.outputs[0].value;
  const auto fixed = [&](double scale) {
    return scale == 1 ? Value() : loss.builder().Scalar(scale, AccumulatorType(loss.dtype()));
  };
  if (const std::optional<double> scale = g.options.loss_scale) {
    if (loss.dtype() != DType::kFloat16 || scale <= kLargestFloat16) return fixed(*scale);
    return BadOption("the loss is float16, so `--loss-scale` can be at most ", kLargestFloat16,
                     ".");
  }
  // Without an optimizer of ours, nothing would skip a step that overflows.
  if (!g.optimizer || !PassesFloat16(*g.rules, loss, g.graphs.parameters.differentiated()))
    return Value();
  if (g.options.target == Target::kOrt) {
    if (g.graphs.parameters.statistics.empty()) SkipOverflows(*g.optimizer);
    return fixed(kFixedScaleOnOrt);
  }
  AdaptLossScale(*g.optimizer);
  g.graphs.loss_scale_state = g.arena.NewInput(TensorType(DType::kFloat32, Shape()));
  return LossScaleFrom(g.graphs.loss_scale_state, loss.dtype());
}

}  // namespace onnxgrad
