// As torch.optim.Adafactor with its defaults. For a matrix it keeps only the mean squared gradient
// of each row and of each column.

#include <limits>

#include "optim/kind.h"

namespace onnxgrad {
namespace {

constexpr double kDecayExponent = -0.8;
constexpr double kLeastScale = 1e-3;  // Lets a parameter of zeros move.

Value RootMeanSquare(Value x) { return Sqrt(MeanAll(x * x)); }

// Each state is the running mean of one of these.
OptimizerState MeanSquares(Value x) {
  if (x.rank() < 2) return {{"variance", x * x}};
  return {{"row_var", ReduceMean(x * x, {-1})}, {"col_var", ReduceMean(x * x, {-2})}};
}

OptimizerState InitialState(Value parameter) {
  OptimizerState state = MeanSquares(parameter);
  for (auto& [name, value] : state) value = ZerosLike(value);
  return state;
}

Value UpdateWithAdafactor(double weight_decay, TensorUpdate& t) {
  for (const auto& [name, square] : MeanSquares(t.gradient)) {
    t.state[name] = t.state[name] + (square - t.state[name]) * Pow(t.step, kDecayExponent);
  }
  const double eps = t.gradient.dtype() == DType::kFloat64 ? std::numeric_limits<double>::epsilon()
                                                           : std::numeric_limits<float>::epsilon();
  const Value variance = t.gradient.rank() < 2 ? t.state["variance"]
                                               : t.state["row_var"] * t.state["col_var"] /
                                                     Max(ReduceMean(t.state["row_var"], {-2}), eps);
  const Value direction = t.gradient / Sqrt(Max(variance, eps * eps));
  const Value rate =
      Max(RootMeanSquare(t.parameter), kLeastScale) * Min(t.learning_rate, 1 / Sqrt(t.step));
  const Value decayed =
      weight_decay == 0 ? t.parameter : t.parameter * (1 - t.learning_rate * weight_decay);
  return decayed - direction * (rate / Max(RootMeanSquare(direction), 1));
}

absl::StatusOr<Optimizer> MakeAdafactor(const Options& options) {
  const double decay = options.weight_decay.value_or(0);
  return Optimizer{
      {InitialState, [decay](TensorUpdate& t) { return UpdateWithAdafactor(decay, t); }},
      {{"weight_decay", decay}}};
}

}  // namespace

OptimizerKind AdafactorOptimizerKind() {
  return {OptimizerType::kAdafactor, "adafactor", {"weight_decay"}, MakeAdafactor};
}

}  // namespace onnxgrad
