// Cuts the gradient at named tensors.

#ifndef ONNXGRAD_PASSES_STOP_GRADIENT_H_
#define ONNXGRAD_PASSES_STOP_GRADIENT_H_

#include <string>
#include <vector>

#include "ir/graph.h"
#include "onnx_io/import.h"

namespace onnxgrad {

// `x`, as a constant for the backward pass.
Value Stopped(Value x);

bool IsStopGradient(const Node& node);

// The names of the tensors that `name` stands for; none if it is unknown.
std::vector<std::string> NamesToStop(const std::string& name, const ImportedModel& model);

// A name is that of a tensor, also within a subgraph, or else of a node, for all its outputs.
absl::StatusOr<Values> StopGradients(Arena& arena, const Values& roots, const ImportedModel& model,
                                     const std::vector<std::string>& names);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_STOP_GRADIENT_H_
