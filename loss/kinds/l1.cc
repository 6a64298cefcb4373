// The absolute error.

#include "blocks/normalize.h"
#include "loss/kind.h"
#include "loss/terms.h"

namespace onnxgrad {

Value L1Loss(Value prediction, Value target, Reduction reduction) {
  return Reduce(Abs(Widen(prediction) - CheckedTarget(target, prediction)), reduction);
}

LossKind L1LossKind() {
  return {
      LossType::kL1, "l1", {"reduction"}, [](const LossContext& context) -> absl::StatusOr<Value> {
        ASSIGN_OR_RETURN(const Value target, context.Target("target"));
        return L1Loss(context.prediction(), target, context.ChooseReduction());
      }};
}

}  // namespace onnxgrad
