// Gradient steps for which ONNX Runtime's training build has a kernel that is right and faster than
// standard operators. Each is one node, whose expansion is its only definition: lowering keeps the
// node where the kernel is at hand, and inlines it elsewhere. docs/performance.md has the timings.

#ifndef ONNXGRAD_BLOCKS_KERNELS_H_
#define ONNXGRAD_BLOCKS_KERNELS_H_

#include <string>

#include "ir/graph.h"

namespace onnxgrad {

// The outputs have the types of `like`.
Values Kernel(const std::string& op_type, const Operands& inputs, Attributes attributes,
              const Values& like);

bool IsKernel(const std::string& domain, const std::string& op_type);

// Whether the node is one of these steps, on the types that its kernel takes.
bool HasKernel(const Node& node);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_KERNELS_H_
