// Keeps weights that training has ruined from replacing a good checkpoint, or being shipped.

#ifndef ONNXGRAD_CHECKPOINT_FINITE_H_
#define ONNXGRAD_CHECKPOINT_FINITE_H_

#include "checkpoint/checkpoint.h"
#include "onnxgrad/manifest.h"

namespace onnxgrad {

// Refuses a checkpoint with NaN or infinity in a tensor that trains, or in the optimizer's state.
// `consequence` completes the message.
absl::Status CheckFinite(const Checkpoint& checkpoint, const char* consequence);

// The same for what an export takes: the tensors that train, and the running statistics.
absl::Status CheckFiniteForExport(Checkpoint checkpoint, const Manifest& manifest);

}  // namespace onnxgrad

#endif  // ONNXGRAD_CHECKPOINT_FINITE_H_
