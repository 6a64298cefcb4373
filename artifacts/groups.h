// --no-decay and --lr-scale: resolves their patterns to the parameters that train.

#ifndef ONNXGRAD_ARTIFACTS_GROUPS_H_
#define ONNXGRAD_ARTIFACTS_GROUPS_H_

#include "artifacts/generation.h"

namespace onnxgrad {

// Fills in the groups of `optimizer`.
absl::Status ChooseGroups(Generation& g, Optimizer& optimizer);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_GROUPS_H_
