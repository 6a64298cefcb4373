// Reads an optimizer model of target `ort` back.

#ifndef ONNXGRAD_TARGETS_ORT_OPTIMIZER_H_
#define ONNXGRAD_TARGETS_ORT_OPTIMIZER_H_

#include "onnx_io/import.h"
#include "onnxgrad/options.h"

namespace onnxgrad {

bool IsOrtOptimizerModel(const onnx::GraphProto& graph);

struct OrtOptimizer {
  Options options;  // Those that give the same optimizer.
  Ports inputs;
  Value rate;  // What the update gets. Nodes may compute it from the given one and the step.
};

absl::StatusOr<OrtOptimizer> ReadOrtOptimizer(Arena& arena, const ModelFile::Ptr& file);

}  // namespace onnxgrad

#endif  // ONNXGRAD_TARGETS_ORT_OPTIMIZER_H_
