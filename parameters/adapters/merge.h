// Folds trained adapters into the weights that they adapt.

#ifndef ONNXGRAD_PARAMETERS_ADAPTERS_MERGE_H_
#define ONNXGRAD_PARAMETERS_ADAPTERS_MERGE_H_

#include "ir/graph.h"

namespace onnxgrad {

// Takes the roots of a graph whose adapters are weights that hold their trained tensors under their
// own names, and returns roots that compute the same. No weight is read here: a merged one is
// computed block by block when it is written. An adapter stays as nodes if its weight is quantized
// or has a use that is not adapted, such as the embedding that a head is tied to.
Values MergeAdapters(Arena& arena, const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_ADAPTERS_MERGE_H_
