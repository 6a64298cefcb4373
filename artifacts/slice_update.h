// An update's temporaries take thrice the largest parameter. With this model, a trainer updates a
// slice at a time instead, whose temporaries stay in the processor's cache.

#ifndef ONNXGRAD_ARTIFACTS_SLICE_UPDATE_H_
#define ONNXGRAD_ARTIFACTS_SLICE_UPDATE_H_

#include <string>

#include "artifacts/generation.h"

namespace onnxgrad {

// The metadata for kSliceUpdateKey. Empty unless a parameter is large, and the optimizer treats all
// elements of all parameters alike.
absl::StatusOr<std::string> DescribeSliceUpdate(const Generation& g);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_SLICE_UPDATE_H_
