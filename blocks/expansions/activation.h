// The activations that recurrent and fused operators name in an attribute.

#ifndef ONNXGRAD_BLOCKS_EXPANSIONS_ACTIVATION_H_
#define ONNXGRAD_BLOCKS_EXPANSIONS_ACTIVATION_H_

#include <functional>
#include <optional>
#include <string>

#include "blocks/expansions/node_check.h"
#include "onnxgrad/builder.h"

namespace onnxgrad {

using Activation = std::function<Value(Value)>;

// Gives an activation's first (0) or second (1) parameter, if the node sets it.
using ActivationParameters = std::function<std::optional<double>(size_t index)>;

// Asks `parameters` once for each one that the activation takes. The name's case does not matter.
// An unknown name or a missing parameter without a default fails `check`.
Activation FindActivation(const std::string& name, const ActivationParameters& parameters,
                          NodeCheck& check);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_EXPANSIONS_ACTIVATION_H_
