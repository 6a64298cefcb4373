#include "optim/loss_scale.h"

#include "optim/update.h"

namespace onnxgrad {
namespace {

// 4096 keeps gradients from 1e-9 to 16. PyTorch's 65536 overflows in the first steps of most runs.
constexpr double kFirstExponent = 12;
constexpr double kLargestFloat16Exponent = 15;
constexpr double kStepsToDouble = 256;
constexpr double kFallOnOverflow = 2;
constexpr double kLeastState = -24;
constexpr double kLargestState = 12;

}  // namespace

Value LossScaleFrom(Value state, DType loss_type) {
  Value exponent = Op("Floor", {state}) + kFirstExponent;
  if (loss_type == DType::kFloat16) exponent = Min(exponent, kLargestFloat16Exponent);
  return Pow(state.builder().Scalar(2, state.dtype()), exponent);
}

Value NextLossScaleState(Value state, Value gradient_norm) {
  // Scaled gradients this small are far from an overflow, so the scale need not wait to rise.
  const Value is_small =
      (gradient_norm > 0) & (gradient_norm * LossScaleFrom(state, DType::kFloat32) < 1);
  const Value change =
      Where(IsFinite(gradient_norm), Where(is_small, 1, 1 / kStepsToDouble), -kFallOnOverflow);
  return Min(Max(state + change, kLeastState), kLargestState);
}

}  // namespace onnxgrad
