// As PyTorch's huber_loss: half the squared error up to delta, and linear beyond.

#include "blocks/normalize.h"
#include "loss/kind.h"
#include "loss/terms.h"

namespace onnxgrad {
namespace {

absl::StatusOr<Value> Huber(const LossContext& context) {
  const double delta = context.options.delta.value_or(1);
  context.settings["delta"] = delta;
  ASSIGN_OR_RETURN(const Value target, context.Target("target"));
  const Value error =
      Abs(Widen(context.prediction()) - CheckedTarget(target, context.prediction()));
  const Value near = Min(error, delta);
  return Reduce(near * (error - near / 2), context.ChooseReduction());
}

}  // namespace

LossKind HuberLossKind() { return {LossType::kHuber, "huber", {"delta", "reduction"}, Huber}; }

}  // namespace onnxgrad
