// The negative log-likelihood, shared by the built-in losses and ONNX's two loss operators.

#ifndef ONNXGRAD_BLOCKS_LIKELIHOOD_H_
#define ONNXGRAD_BLOCKS_LIKELIHOOD_H_

#include "onnxgrad/builder.h"

namespace onnxgrad {

// Both have the labels' shape, and are zero where a label is ignored.
struct LikelihoodTerms {
  Value losses;
  Value weights;  // Their sum is what a mean divides by.
};

struct LikelihoodOptions {
  int64_t class_axis = 1;
  Ints ignored_labels;
  Value class_weights;  // Optional.
  double label_smoothing = 0;
};

// A label that is out of range and not ignored gives a run-time error or NaN.
LikelihoodTerms NegativeLogLikelihood(Value log_probabilities, Value labels,
                                      const LikelihoodOptions& options);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_LIKELIHOOD_H_
