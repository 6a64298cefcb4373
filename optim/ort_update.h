// The optimizers as the nodes that ONNX Runtime's training API insists on. They update sequences
// of float32 tensors in place, and have neither momentum nor weight decay for SGD.

#ifndef ONNXGRAD_OPTIM_ORT_UPDATE_H_
#define ONNXGRAD_OPTIM_ORT_UPDATE_H_

#include "onnxgrad/builder.h"
#include "optim/settings.h"

namespace onnxgrad {

struct OrtOptimizerInputs {
  Value learning_rate;
  Value step;
  Value parameters;
  Value gradients;
  Value first_moments;
  Value second_moments;
};

// Returns the flag that says whether the step was taken.
Value OrtUpdate(const OptimizerSettings& settings, const OrtOptimizerInputs& inputs);

}  // namespace onnxgrad

#endif  // ONNXGRAD_OPTIM_ORT_UPDATE_H_
