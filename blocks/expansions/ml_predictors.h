// The linear models of ai.onnx.ml, whose weights are attributes.

#ifndef ONNXGRAD_BLOCKS_EXPANSIONS_ML_PREDICTORS_H_
#define ONNXGRAD_BLOCKS_EXPANSIONS_ML_PREDICTORS_H_

#include "onnxgrad/builder.h"

namespace onnxgrad {

// Whether the node is a LinearClassifier or a LinearRegressor.
bool IsLinearModel(const Node& node);

// New tensors: the coefficients as [scores, features], then the intercepts if there are any. They
// are named after their attributes, and poisoned if those do not fit.
Values LinearWeights(const NodeView& n);

// The node's outputs, as computed with these weights.
Values LinearModel(const NodeView& n, const Values& weights);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_EXPANSIONS_ML_PREDICTORS_H_
