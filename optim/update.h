// One step of an optimizer for all parameters, in standard operators.

#ifndef ONNXGRAD_OPTIM_UPDATE_H_
#define ONNXGRAD_OPTIM_UPDATE_H_

#include <vector>

#include "optim/kind.h"

namespace onnxgrad {

// The state for `parameter` before the first step.
OptimizerState InitialState(const Optimizer& optimizer, Value parameter);

struct UpdatedTensor {
  Value parameter;
  OptimizerState state_inputs;  // New inputs of the graph, which a driver starts at zero.
  OptimizerState state;
};

// The L2 norm of all of them together, in float32 or float64.
Value JointNorm(const Values& gradients);

// For a norm, which is never negative.
Value IsFinite(Value norm);

struct Updates {
  std::vector<UpdatedTensor> tensors;
  Value gradient_norm;  // Before clipping. Empty unless the optimizer needs it.
};

// `learning_rate` is a float32 scalar, and `step` an int64 one that counts from 1. A runtime may
// write each result over the value that it follows from. `norm`, if it is given, stands for the
// gradients' own.
Updates Update(const Optimizer& optimizer, Value learning_rate, Value step,
               const Values& parameters, Values gradients, Value norm = {});

}  // namespace onnxgrad

#endif  // ONNXGRAD_OPTIM_UPDATE_H_
