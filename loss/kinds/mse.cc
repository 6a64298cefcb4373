// The squared error.

#include "blocks/normalize.h"
#include "loss/kind.h"
#include "loss/terms.h"

namespace onnxgrad {

Value MseLoss(Value prediction, Value target, Reduction reduction) {
  return Reduce(Pow(Widen(prediction) - CheckedTarget(target, prediction), 2), reduction);
}

LossKind MseLossKind() {
  return {LossType::kMse,
          "mse",
          {"reduction"},
          [](const LossContext& context) -> absl::StatusOr<Value> {
            ASSIGN_OR_RETURN(const Value target, context.Target("target"));
            return MseLoss(context.prediction(), target, context.ChooseReduction());
          }};
}

}  // namespace onnxgrad
