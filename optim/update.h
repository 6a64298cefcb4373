// The optimizers in standard operators.

#ifndef ONNXGRAD_OPTIM_UPDATE_H_
#define ONNXGRAD_OPTIM_UPDATE_H_

#include <string>
#include <vector>

#include "onnxgrad/builder.h"
#include "optim/settings.h"

namespace onnxgrad {

// The suffixes of the tensors that the optimizer keeps for each parameter.
std::vector<std::string> StateNames(const OptimizerSettings& settings);

// The state of a 16-bit parameter is float32, in which squared gradients do not vanish.
Type StateType(Value parameter);

struct ParameterState {
  Value parameter;
  Values state;  // In the order of StateNames.
};

// One step for all parameters. `learning_rate` is a float32 scalar and `step` an int64 one, from 1.
std::vector<ParameterState> Update(const OptimizerSettings& settings, Value learning_rate,
                                   Value step, const std::vector<ParameterState>& current,
                                   Values gradients);

}  // namespace onnxgrad

#endif  // ONNXGRAD_OPTIM_UPDATE_H_
