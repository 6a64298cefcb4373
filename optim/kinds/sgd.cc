// SGD with momentum. With Options::coupled_decay, or without weight decay, it is torch.optim.SGD.

#include "base/dtype.h"
#include "ir/graph.h"
#include "optim/kind.h"

namespace onnxgrad {
namespace {

Value OrtSgdNode(Values inputs, Value signal) {
  if (signal) inputs.push_back(signal);
  // The web runtime refuses this flag unless it is a scalar.
  return inputs[0].builder().CustomOp(kMicrosoftDomain, "SGDOptimizerV2",
                                      {inputs.begin(), inputs.end()}, {},
                                      {TensorType(DType::kBool, Shape())})[0];
}

absl::StatusOr<Optimizer> MakeSgd(const Options& options) {
  const double momentum = options.momentum.value_or(0);
  const double decay = options.weight_decay.value_or(0);
  if (options.target == Target::kOrt && (momentum != 0 || decay != 0)) {
    return Refusal("the SGD of ONNX Runtime's training API has no ",
                   momentum != 0 ? "`--momentum`" : "`--weight-decay`",
                   ". Use `--target standard`.");
  }
  const auto initial_state = [momentum](Value p) {
    return momentum == 0 ? OptimizerState() : OptimizerState{{"momentum", ZerosLike(p)}};
  };
  const bool is_coupled = options.coupled_decay;
  const auto update = [=](TensorUpdate& t) {
    Value direction = t.gradient;
    if (decay != 0 && is_coupled) direction = direction + t.parameter * decay;
    if (momentum != 0) direction = t.state["momentum"] = t.state["momentum"] * momentum + direction;
    if (decay != 0 && !is_coupled) direction = direction + t.parameter * decay;
    return t.parameter - direction * t.learning_rate;
  };
  const auto ort_node = [](const Values& in, Value signal) {
    return OrtSgdNode({in[kOrtRate], in[kOrtParameters], in[kOrtGradients]}, signal);
  };
  return Optimizer{
      .rule = {initial_state, update},
      .settings = {{"momentum", momentum}, {"weight_decay", decay}, {"coupled_decay", is_coupled}},
      .is_elementwise = true,
      .ort_node = ort_node,
      .ort_moments = 1};
}

}  // namespace

Value SgdOptimizer(Value learning_rate, Value parameters, Value gradients) {
  return OrtSgdNode({learning_rate, parameters, gradients}, {});
}

OptimizerKind SgdOptimizerKind() {
  return {OptimizerType::kSgd, "sgd", {"momentum", "weight_decay"}, MakeSgd};
}

}  // namespace onnxgrad
