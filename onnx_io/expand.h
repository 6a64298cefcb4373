// Replaces nodes by what they mean: a function's body, an expansion of onnxgrad's own, or the
// function body in ONNX's specification, in that order of preference.

#ifndef ONNXGRAD_ONNX_IO_EXPAND_H_
#define ONNXGRAD_ONNX_IO_EXPAND_H_

#include <functional>
#include <optional>

#include "ir/graph.h"

namespace onnxgrad {

bool CanExpand(const Node& node);

// Adds the nodes, and returns one value for each of the node's outputs.
Values ExpandNode(const Node& node);

// Nothing, and no fault, if the node cannot be expanded.
std::optional<Values> TryExpand(const Node& node);

// Expands the chosen nodes that `roots` depend on, but not the nodes that this adds.
Values ExpandWhere(Arena& arena, const Values& roots,
                   const std::function<bool(const Node&)>& chosen);

// The node's attributes, and the schema's default for each that it leaves out.
Attributes AttributesWithDefaults(const Node& node);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_EXPAND_H_
