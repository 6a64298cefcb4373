// Splits a model whose frozen part is worth caching.

#ifndef ONNXGRAD_ARTIFACTS_FEATURES_HALVES_H_
#define ONNXGRAD_ARTIFACTS_FEATURES_HALVES_H_

#include <optional>

#include "artifacts/generation.h"

namespace onnxgrad {

// Needs the parameters, and the graph as it was imported.
std::optional<Halves> SplitAtFeatures(Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_FEATURES_HALVES_H_
