// Tells the app's inputs and outputs from those that the trainer supplies, and checks the former.

#ifndef ONNXGRAD_TRAIN_PORTS_H_
#define ONNXGRAD_TRAIN_PORTS_H_

#include <vector>

#include "absl/status/status.h"
#include "onnxgrad/roles.h"

namespace onnxgrad::train {

// Whether the checkpoint supplies such an input.
bool IsStored(Role role);

// Whether the app feeds or gets such a port.
bool BelongsToApp(Role role);
std::vector<PortInfo> AppPorts(const std::vector<PortInfo>& ports);

// Refuses inputs of other types than `model` declares, or that disagree on a named dim where that
// cannot be meant.
absl::Status CheckInputs(const Signature& model, const std::vector<Type>& given);

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_PORTS_H_
