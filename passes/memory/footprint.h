// How much memory values take while a graph runs.

#ifndef ONNXGRAD_PASSES_MEMORY_FOOTPRINT_H_
#define ONNXGRAD_PASSES_MEMORY_FOOTPRINT_H_

#include <optional>

#include "ir/graph.h"

namespace onnxgrad {

// Whether the node's output is its first input under another shape, in the same memory.
bool IsView(const Node& node);

// Nothing unless all its dims are numbers.
std::optional<uint64_t> ExactBytes(Value value);

// The most that the outputs of nodes take at one time, in the order of ir/schedule.h. The inside
// of subgraphs is not counted. Nothing unless all dims are numbers.
std::optional<uint64_t> PeakBytes(const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_MEMORY_FOOTPRINT_H_
