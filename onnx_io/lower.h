// Leaves only operators that the artifacts' opset has, and vendor operators that are unknown.

#ifndef ONNXGRAD_ONNX_IO_LOWER_H_
#define ONNXGRAD_ONNX_IO_LOWER_H_

#include <functional>
#include <optional>

#include "ir/graph.h"

namespace onnxgrad {

// Gives other nodes that do the work of `node`, or nothing if it may stay.
using NodeRewrite = std::function<std::optional<Values>(const Node& node)>;

struct LowerOptions {
  int opset = 0;
  bool keeps_kernels = false;  // Those of blocks/kernels.h.
  bool keeps_tiled = false;    // Those of blocks/tiles.h.
  NodeRewrite before;          // Sees each node first. What it adds is lowered in turn.
  NodeRewrite after;           // Sees each lowered node. What it adds must need no lowering.
};

// A node that the opset cannot express is a fault.
Values Lower(Arena& arena, const Values& roots, const LowerOptions& options);

// Lowers the nodes that `keeps_tiled` has left, and no other a second time. `finish` gets the
// results of each, and the id of the first node that was made for it.
Values LowerTiled(Arena& arena, const Values& roots, const LowerOptions& options,
                  const std::function<Values(const Values& results, size_t first_id)>& finish);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_LOWER_H_
