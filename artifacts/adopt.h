// --adopt: reads a set of artifacts, with its training so far, to lay it out anew.

#ifndef ONNXGRAD_ARTIFACTS_ADOPT_H_
#define ONNXGRAD_ARTIFACTS_ADOPT_H_

#include "artifacts/generation.h"

namespace onnxgrad {

// The pass. It takes the place of all that lead from a forward model to the gradients.
absl::Status AdoptArtifacts(Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_ADOPT_H_
