// Finds spelled-out functions whose gradient is better taken whole than step by step.

#ifndef ONNXGRAD_AUTOGRAD_COMPOSITES_RECOGNIZE_H_
#define ONNXGRAD_AUTOGRAD_COMPOSITES_RECOGNIZE_H_

#include <functional>
#include <string>

#include "ir/graph.h"

namespace onnxgrad {

struct RecognizeOptions {
  // A function that is spelled with an operator that the user gave a rule stays as it is.
  std::function<bool(const std::string& op_type)> has_custom_rule;
  bool vendor_kernels = false;  // Whether ONNX Runtime's training kernels are at hand.
};

// Nodes before `first_id` stay as they are.
Values RecognizeComposites(Arena& arena, const Values& roots, const RecognizeOptions& options,
                           size_t first_id = 0);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_COMPOSITES_RECOGNIZE_H_
