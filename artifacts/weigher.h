// A loss that is a mean divides by a count, such as that of the labels which are not ignored. To
// add up batches as if they were one, a driver needs each one's count. A small model computes it
// from the batch alone, so the training model keeps its outputs.

#ifndef ONNXGRAD_ARTIFACTS_WEIGHER_H_
#define ONNXGRAD_ARTIFACTS_WEIGHER_H_

#include "artifacts/generation.h"

namespace onnxgrad {

// The pass. It makes no model for a loss that does not end in such means, or whose count never
// varies.
absl::Status MakeWeigher(Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_WEIGHER_H_
