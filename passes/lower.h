// Leaves only operators that the artifacts' opset has, and vendor operators that are unknown.

#ifndef ONNXGRAD_PASSES_LOWER_H_
#define ONNXGRAD_PASSES_LOWER_H_

#include "ir/graph.h"

namespace onnxgrad {

struct LowerOptions {
  int opset = 0;
  // For ONNX Runtime's training API. That relies on BatchNormalization overwriting its statistics,
  // which anywhere else would change the caller's arrays. And it has faults of its own.
  bool for_training_runtime = false;
  bool keeps_kernels = false;  // Those of blocks/kernels.h.
};

// A node that the opset cannot express is a fault.
Values Lower(Arena& arena, const Values& roots, const LowerOptions& options);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_LOWER_H_
