// The optimizer model of Options::custom_optimizer, which is written as it is.

#ifndef ONNXGRAD_ARTIFACTS_CUSTOM_OPTIMIZER_H_
#define ONNXGRAD_ARTIFACTS_CUSTOM_OPTIMIZER_H_

#include "ir/save.h"
#include "onnxgrad/artifacts.h"

namespace onnxgrad {

struct CustomOptimizer {
  Model signature;  // For the manifest: its ports have no values.
  SavedModel saved;
};

// Asks for the model, and refuses one that ONNX Runtime's training API would not load.
absl::StatusOr<CustomOptimizer> BuildCustomOptimizer(const Options& options, const Report& report);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_CUSTOM_OPTIMIZER_H_
