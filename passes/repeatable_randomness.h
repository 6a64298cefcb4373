// Turns random numbers into hashes of one seed and of the position in the tensor.

#ifndef ONNXGRAD_PASSES_REPEATABLE_RANDOMNESS_H_
#define ONNXGRAD_PASSES_REPEATABLE_RANDOMNESS_H_

#include "ir/graph.h"

namespace onnxgrad {

// The gradient of a subgraph runs that subgraph again, and must then see the same random numbers.
// So within subgraphs they follow from the iterations of the enclosing loops, and from a seed that
// the main graph draws in every run.
Values MakeRandomnessRepeatable(Arena& arena, const Values& roots);

// Makes the random numbers of a lowered main graph follow from kNoiseInput of onnxgrad/runtime.h.
Values SeedRandomness(Arena& arena, const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_REPEATABLE_RANDOMNESS_H_
