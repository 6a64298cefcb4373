// The optimizer model of Options::custom_optimizer, which is written as it is.

#ifndef ONNXGRAD_TARGETS_CUSTOM_ORT_OPTIMIZER_H_
#define ONNXGRAD_TARGETS_CUSTOM_ORT_OPTIMIZER_H_

#include <string>

#include "onnxgrad/manifest.h"
namespace onnxgrad {

struct CustomOrtOptimizer {
  std::string model;
  Manifest::ModelInfo info;
};

// Asks for the model, and refuses one that ONNX Runtime's training API would not load.
absl::StatusOr<CustomOrtOptimizer> BuildCustomOrtOptimizer(const Options& options,
                                                           const Report& report);

}  // namespace onnxgrad

#endif  // ONNXGRAD_TARGETS_CUSTOM_ORT_OPTIMIZER_H_
