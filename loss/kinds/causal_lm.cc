// Cross-entropy of each position's scores and the next position's label.

#include "loss/kind.h"
#include "loss/terms.h"

namespace onnxgrad {

Value CausalLmLoss(Value scores, Value labels, const CrossEntropyOptions& options) {
  if (options.ignored_labels.empty() || scores.axis(options.class_axis) != scores.rank() - 1)
    return scores.builder().Fail("a causal loss needs an ignored label, and the classes last.");
  // Moving the labels spares a copy of the scores, which are far larger.
  labels = CheckedLabels(labels, scores, options.class_axis);
  Ints pads(2 * labels.rank());
  if (!pads.empty()) pads.back() = 1;
  const Value padded = Op("Pad", {labels, pads, options.ignored_labels.front()});
  return Likelihood(scores, Slice(padded, -1, 1, SizeOf(padded, -1)), options);
}

LossKind CausalLmLossKind() {
  return {LossType::kCausalLm,
          "causal-lm",
          {"class_axis", "ignore_index", "label_smoothing", "reduction"},
          [](const LossContext& context) {
            return context.ApplyToLabels(CausalLmLoss, /*over_sequences=*/true);
          }};
}

}  // namespace onnxgrad
