// The built-in losses. Each returns a scalar, in float32 if the prediction is a 16-bit float.

#ifndef ONNXGRAD_LOSS_LOSSES_H_
#define ONNXGRAD_LOSS_LOSSES_H_

#include "blocks/likelihood.h"
#include "onnxgrad/artifacts.h"
#include "onnxgrad/builder.h"

namespace onnxgrad {

// The labels have the shape of the scores without the class axis. A mean over no labels is zero.
Value CrossEntropyLoss(Value scores, Value labels, const LikelihoodOptions& options,
                       Reduction reduction);

// The scores at each position predict the label at the next. Some label must be an ignored one.
Value CausalLmLoss(Value scores, Value labels, const LikelihoodOptions& options,
                   Reduction reduction);

// The target has the shape of the prediction.
Value MseLoss(Value prediction, Value target, Reduction reduction);
Value L1Loss(Value prediction, Value target, Reduction reduction);
Value BceWithLogitsLoss(Value logits, Value target, Reduction reduction);

}  // namespace onnxgrad

#endif  // ONNXGRAD_LOSS_LOSSES_H_
