// Symbolic shape inference for one node at a time.

#ifndef ONNXGRAD_SHAPE_INFERENCE_H_
#define ONNXGRAD_SHAPE_INFERENCE_H_

#include <vector>

#include "ir/graph.h"

namespace onnxgrad {

// Whether onnxgrad has a symbolic rule for the operator; ONNX's own inference serves the others.
bool HasShapeRule(const Node& node);

// The types of the outputs of a node that fits its schema. What cannot be known stays unknown, and
// a contradiction is recorded in the arena.
std::vector<Type> InferTypes(Arena& arena, const Node& node, size_t output_count);

// Follows the values of small tensors, such as shapes, through a node whose types are inferred.
void InferContents(const Node& node);

}  // namespace onnxgrad

#endif  // ONNXGRAD_SHAPE_INFERENCE_H_
