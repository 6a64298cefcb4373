// Binary cross-entropy of raw scores.

#include "blocks/normalize.h"
#include "loss/kind.h"
#include "loss/terms.h"

namespace onnxgrad {

Value BceWithLogitsLoss(Value logits, Value target, Reduction reduction,
                        const BceWeights& weights) {
  // max(x, 0) - x t + log(1 + exp(-|x|)). Both kinks take the same side at 0, so they cancel.
  const Value x = Widen(logits);
  const Value t = CheckedTarget(target, logits);
  const Value positive = x > 0;
  const Value tail = Log(1 + Exp(Where(positive, -x, x)));
  Value losses = x * Where(positive, 1 - t, -t) + tail;
  if (weights.pos_weight) {
    const Value minus_log_sigmoid = tail - Where(positive, 0, x);
    losses = losses + (Cast(weights.pos_weight, x.dtype()) - 1) * t * minus_log_sigmoid;
  }
  if (weights.weight) losses = losses * Cast(weights.weight, x.dtype());
  return Reduce(losses, reduction);
}

LossKind BceWithLogitsLossKind() {
  return {LossType::kBceWithLogits,
          "bce-with-logits",
          {"reduction"},
          [](const LossContext& context) -> absl::StatusOr<Value> {
            ASSIGN_OR_RETURN(const Value target, context.Target("target"));
            return BceWithLogitsLoss(context.RawScores(Activation::kSigmoid), target,
                                     context.ChooseReduction());
          }};
}

}  // namespace onnxgrad
