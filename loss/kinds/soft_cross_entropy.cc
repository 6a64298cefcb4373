// Softmax cross-entropy against a probability for each class, as for distillation or mixup.

#include <limits>

#include "blocks/normalize.h"
#include "loss/kind.h"
#include "loss/terms.h"

namespace onnxgrad {
namespace {

absl::StatusOr<Value> SoftCrossEntropy(const LossContext& context) {
  ASSIGN_OR_RETURN(const int64_t axis, context.ChooseClassAxis(/*over_sequences=*/false));
  ASSIGN_OR_RETURN(const Value given, context.Target("target"));
  const Value scores = Widen(context.RawScores(Activation::kSoftmax));
  const double smoothing = context.options.label_smoothing.value_or(0);
  context.settings["label_smoothing"] = smoothing;
  Value target = CheckedTarget(given, scores);
  if (smoothing > 0)
    target = target * (1 - smoothing) + smoothing / Cast(SizeOf(scores, axis), target.dtype());
  // A class that is masked with -inf and has no probability adds zero, not NaN.
  const Value logs =
      Max(Op("LogSoftmax", {scores}, {{"axis", axis}}), std::numeric_limits<float>::lowest());
  return Reduce(-ReduceSum(target * logs, {axis}), context.ChooseReduction());
}

}  // namespace

LossKind SoftCrossEntropyLossKind() {
  return {LossType::kSoftCrossEntropy,
          "soft-cross-entropy",
          {"class_axis", "label_smoothing", "reduction"},
          SoftCrossEntropy};
}

}  // namespace onnxgrad
