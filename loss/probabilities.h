// Many models end in Softmax or Sigmoid, while the losses take raw scores. This finds those scores.

#ifndef ONNXGRAD_LOSS_PROBABILITIES_H_
#define ONNXGRAD_LOSS_PROBABILITIES_H_

#include <optional>

#include "ir/graph.h"

namespace onnxgrad {

enum class Activation : uint8_t { kSoftmax, kLogSoftmax, kSigmoid };

// What is known of a tensor that holds probabilities, or their logarithms.
struct Probabilities {
  Activation activation = Activation::kSoftmax;
  Value source;  // The model's own tensor before the activation.
  // The raw scores, in the tensor's shape. Empty if there are none, as for a mean of probabilities.
  Value scores;
  // The axis along which a softmax sums to one. Without it, its `scores` are the logarithms.
  std::optional<int64_t> axis;
};

std::optional<Probabilities> FindProbabilities(Value tensor);

// For a tensor that is not known to hold probabilities: the input of a Softmax or Sigmoid, if all
// of the tensor comes from such nodes with no layer in between. Else empty.
Value ActivatedBefore(Value tensor);

// Scores whose softmax, or whose sigmoid, gives back the probabilities in `tensor`.
Value ScoresForSoftmax(const Probabilities& found, Value tensor);
Value ScoresForSigmoid(const Probabilities& found, Value tensor);

// As the manifest spells it: "log_softmax".
std::string ToString(Activation activation);

// For a loss that is taken as it was written: warns where it applies an activation a second time.
void WarnOfDoubleActivation(Value loss, std::vector<std::string>& warnings);

}  // namespace onnxgrad

#endif  // ONNXGRAD_LOSS_PROBABILITIES_H_
