// What the operators of ai.onnx.ml share.

#ifndef ONNXGRAD_SHAPE_ML_DOMAIN_H_
#define ONNXGRAD_SHAPE_ML_DOMAIN_H_

#include "onnxgrad/builder.h"

namespace onnxgrad {

inline constexpr char kMlDomain[] = "ai.onnx.ml";

// The number of a classifier's labels, whichever attribute holds them.
int64_t LabelCount(const NodeView& n);

}  // namespace onnxgrad

#endif  // ONNXGRAD_SHAPE_ML_DOMAIN_H_
