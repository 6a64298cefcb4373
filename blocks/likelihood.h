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

// Whether each label is one of `ignored`. Empty if there are none.
Value IsIgnored(Value labels, const Ints& ignored);

// The terms of the softmax cross-entropy of raw scores.
LikelihoodTerms CrossEntropyTerms(Value scores, Value labels, const LikelihoodOptions& options);

// The sum of those losses. Over many classes, a node kCrossEntropySum hands it on and tells what it
// is, so that it can be computed in tiles. Its inputs are the sum, the scores, the labels and the
// class weights.
inline constexpr char kCrossEntropySum[] = "CrossEntropySum";
Value CrossEntropySum(Value losses, Value scores, Value labels, const LikelihoodOptions& options);
LikelihoodOptions OptionsOfSum(const NodeView& n);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_LIKELIHOOD_H_
