#include "optim/update.h"

#include <cmath>

#include "blocks/indexing.h"
#include "blocks/normalize.h"
#include "ir/dtype.h"

namespace onnxgrad {
namespace {

// Wide enough to accumulate in. With a last axis of 1, as a pointwise convolution's weight has,
// onnxruntime would broadcast a scalar one element at a time.
Value Workable(Value x) { return Widen(x.dim(-1).Is(1) ? Flat(x) : x); }

// Scales all gradients alike, so that their joint norm is at most `max_norm`.
void Clip(Values& gradients, double max_norm) {
  Value squares;
  for (const Value gradient : gradients) {
    const Value sum = SumAll(gradient * gradient);
    if (squares && sum.dtype() == DType::kFloat64) squares = Cast(squares, sum.dtype());
    squares = squares ? squares + Cast(sum, squares.dtype()) : sum;
  }
  const Value scale = Min(max_norm / (Sqrt(squares) + 1e-6), 1);
  for (Value& gradient : gradients) gradient = gradient * Cast(scale, gradient.dtype());
}

// 1 - beta^step, by way of tanh: in float32, the subtraction would cancel most digits.
Value BiasCorrection(double beta, Value step) {
  if (beta == 0) return step.builder().Scalar(1, step.dtype());
  const Value t = Tanh(step * (-std::log(beta) / 2));
  return 2 * t / (1 + t);
}

ParameterState AdamW(const OptimizerSettings& s, Value rate, Value step, const ParameterState& old,
                     Value gradient) {
  const Value first = old.state[0] * s.beta1 + gradient * (1 - s.beta1);
  const Value second = old.state[1] * s.beta2 + gradient * gradient * (1 - s.beta2);
  const Value first_correction = BiasCorrection(s.bias_correction ? s.beta1 : 0, step);
  const Value root_correction = Sqrt(BiasCorrection(s.bias_correction ? s.beta2 : 0, step));
  const auto decayed = [&](Value weight) {
    if (s.weight_decay == 0) return weight;
    return s.mode == AdamWMode::kTorch ? weight * (1 - rate * s.weight_decay)
                                       : weight - weight * (rate * s.weight_decay);
  };
  // The two modes differ in whether eps is corrected too, and in when the decay applies.
  const bool as_torch = s.mode == AdamWMode::kTorch;
  const Value divisor = as_torch ? Sqrt(second) + root_correction * s.eps : Sqrt(second) + s.eps;
  const Value change = first / divisor * (rate * root_correction / first_correction);
  return {as_torch ? decayed(old.parameter) - change : decayed(old.parameter - change),
          {first, second}};
}

// As torch.optim.SGD, whose weight decay is a term of the gradient.
ParameterState Sgd(const OptimizerSettings& s, Value rate, const ParameterState& old,
                   Value gradient) {
  if (s.weight_decay != 0) gradient = gradient + old.parameter * s.weight_decay;
  if (old.state.empty()) return {old.parameter - gradient * rate, {}};
  const Value velocity = old.state[0] * s.momentum + gradient;
  return {old.parameter - velocity * rate, {velocity}};
}

}  // namespace

std::vector<std::string> StateNames(const OptimizerSettings& settings) {
  if (settings.type == OptimizerType::kAdamW) return {"exp_avg", "exp_avg_sq"};
  if (settings.momentum != 0) return {"momentum"};
  return {};
}

Type StateType(Value parameter) {
  return TensorType(AccumulatorType(parameter.dtype()), parameter.type().shape);
}

std::vector<ParameterState> Update(const OptimizerSettings& settings, Value learning_rate,
                                   Value step, const std::vector<ParameterState>& current,
                                   Values gradients) {
  for (Value& gradient : gradients) gradient = Workable(gradient);
  if (settings.clip_grad_norm) Clip(gradients, *settings.clip_grad_norm);
  std::vector<ParameterState> next;
  for (size_t i = 0; i < current.size(); ++i) {
    ParameterState wide = {Workable(current[i].parameter), current[i].state};
    for (Value& state : wide.state) state = Workable(state);
    const DType dtype = wide.parameter.dtype();
    const Value rate = Cast(learning_rate, dtype);
    next.push_back(settings.type == OptimizerType::kAdamW
                       ? AdamW(settings, rate, Cast(step, dtype), wide, gradients[i])
                       : Sgd(settings, rate, wide, gradients[i]));
    const Value like = current[i].parameter;
    next.back().parameter = ReshapeLike(Cast(next.back().parameter, like.dtype()), like);
    for (Value& state : next.back().state) state = ReshapeLike(state, like);
  }
  return next;
}

}  // namespace onnxgrad
