// Other spellings for nodes that a runtime is known to compute wrongly, mostly without a word.

#ifndef ONNXGRAD_PASSES_RUNTIME_FAULTS_H_
#define ONNXGRAD_PASSES_RUNTIME_FAULTS_H_

#include <optional>

#include "ir/graph.h"

namespace onnxgrad {

// The outputs of nodes that mean the same as `node`, or nothing if it meets no such fault.
std::optional<Values> AvoidKernelFault(const Node& node);

// The same for faults of onnxruntime-training whose cure costs time. The result needs no lowering.
std::optional<Values> AvoidTrainingRuntimeFault(const Node& node);

// OpenVINO 2026.5 takes a square constant for its transpose, if products read it both ways. That is
// what a frozen layer's forward and backward pass do. So the later products get the constant as
// their left operand. `inputs` are the weights that are no constants.
Values MoveSquareWeightsLeft(Arena& arena, const Values& roots, const Values& inputs);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_RUNTIME_FAULTS_H_
