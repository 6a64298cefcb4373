// The dynamic loss scale. Its state is one float32 that starts at zero, as all of an optimizer's
// does: the binary logarithm of the scale over its first value, plus the progress to the next rise.

#ifndef ONNXGRAD_OPTIM_LOSS_SCALE_H_
#define ONNXGRAD_OPTIM_LOSS_SCALE_H_

#include "onnxgrad/builder.h"

namespace onnxgrad {

// The factor on a loss of this type, as float32.
Value LossScaleFrom(Value state, DType loss_type);

// The state after an update whose unscaled gradients had this norm.
Value NextLossScaleState(Value state, Value gradient_norm);

}  // namespace onnxgrad

#endif  // ONNXGRAD_OPTIM_LOSS_SCALE_H_
