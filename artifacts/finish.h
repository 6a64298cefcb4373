// Takes a model from the builder's graph to the one that is saved.

#ifndef ONNXGRAD_ARTIFACTS_FINISH_H_
#define ONNXGRAD_ARTIFACTS_FINISH_H_

#include <optional>

#include "artifacts/targets.h"
#include "passes/lower.h"

namespace onnxgrad {

// `constants` are as for Simplify.
void Finish(Arena& arena, const LowerOptions& lowering, const Values& constants, Model& model);

// For a model that holds a backward pass; see passes/recompute.h.
void AddRecomputation(Arena& arena, bool activations, Model& model);

// For target `standard`: spellings that runtimes other than onnxruntime need.
void SuitCompilers(Arena& arena, int opset, Model& model);

// The weights, the gradients, the optimizer's state and the activations at their peak. Nothing
// unless all dims are numbers.
std::optional<uint64_t> EstimateStepMemory(const Model& training,
                                           const OptimizerSettings& optimizer);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_FINISH_H_
