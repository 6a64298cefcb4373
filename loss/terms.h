// The steps that several losses share.

#ifndef ONNXGRAD_LOSS_TERMS_H_
#define ONNXGRAD_LOSS_TERMS_H_

#include "onnxgrad/blocks.h"

namespace onnxgrad {

// Each returns its first argument in the form that the loss computes with, and makes a wrong shape
// a fault or, where only the runtime can tell, a run-time error.
Value CheckedLabels(Value labels, Value scores, int64_t class_axis);
Value CheckedTarget(Value target, Value prediction);

Value Reduce(Value losses, Reduction reduction);

// The cross-entropy of scores and labels that are checked already.
Value Likelihood(Value scores, Value labels, const CrossEntropyOptions& options);

}  // namespace onnxgrad

#endif  // ONNXGRAD_LOSS_TERMS_H_
