// Leaves only operators that the artifacts' opset has, and vendor operators that are unknown.

#ifndef ONNXGRAD_PASSES_LOWER_H_
#define ONNXGRAD_PASSES_LOWER_H_

#include "ir/graph.h"

namespace onnxgrad {

struct LowerOptions {
  int opset = 0;
  // onnxruntime's BatchNormalization in training mode overwrites its statistics. The training API
  // relies on that; anywhere else it would change the caller's arrays.
  bool updates_statistics_in_place = false;
  bool keeps_kernels = false;  // Those of blocks/kernels.h.
};

// A node that the opset cannot express is a fault.
Values Lower(Arena& arena, const Values& roots, const LowerOptions& options);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_LOWER_H_
