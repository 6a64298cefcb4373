// Custom rules that are written as ONNX functions, for --custom-grads.

#ifndef ONNXGRAD_AUTOGRAD_FUNCTION_RULES_H_
#define ONNXGRAD_AUTOGRAD_FUNCTION_RULES_H_

#include "onnx_io/model_file.h"
#include "onnxgrad/gradients.h"

namespace onnxgrad {

// Adds a rule for each function of `file` that is named <Op>Grad, and warns of those that
// neither are rules nor serve one.
absl::Status AddFunctionRules(const ModelFile::Ptr& file, GradientRegistry& registry,
                              std::vector<std::string>& warnings);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_FUNCTION_RULES_H_
