// The gradient of a subgraph runs that subgraph again, and must then see the same random numbers.
// So within subgraphs, they become a hash of one seed, which the main graph draws in every run,
// of the iterations of the enclosing loops, and of the position in the tensor.

#ifndef ONNXGRAD_PASSES_REPEATABLE_RANDOMNESS_H_
#define ONNXGRAD_PASSES_REPEATABLE_RANDOMNESS_H_

#include "ir/graph.h"

namespace onnxgrad {

Values MakeRandomnessRepeatable(Arena& arena, const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_REPEATABLE_RANDOMNESS_H_
