// Softmax cross-entropy of raw scores and labels.

#include "loss/kind.h"
#include "loss/terms.h"

namespace onnxgrad {

Value CrossEntropyLoss(Value scores, Value labels, const CrossEntropyOptions& options) {
  return Likelihood(scores, CheckedLabels(labels, scores, options.class_axis), options);
}

LossKind CrossEntropyLossKind() {
  return {LossType::kCrossEntropy,
          "cross-entropy",
          {"class_axis", "ignore_index", "label_smoothing", "reduction"},
          [](const LossContext& context) {
            return context.ApplyToLabels(CrossEntropyLoss, /*over_sequences=*/false);
          }};
}

}  // namespace onnxgrad
