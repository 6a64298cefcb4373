#include "loss/losses.h"

#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "blocks/normalize.h"
#include "ir/dim.h"

namespace onnxgrad {
namespace {

// Runtimes do not check that dims of one name are equal, so a batch of another size would
// broadcast or be cut short without a word. A Reshape makes that a run-time error.
Value Checked(Value given, Value shape) {
  const bool is_checked = StaticDims(given.type().shape) && shape.constant_ints();
  return is_checked ? given : Op("Reshape", {given, shape}, {{"allowzero", 1}});
}

Value CheckedLabels(Value labels, Value scores, int64_t class_axis) {
  const int64_t axis = scores.axis(class_axis);
  return Checked(Cast(labels, DType::kInt64),
                 JoinSizes(scores.builder(),
                           {ShapeOf(scores, 0, axis), ShapeOf(scores, axis + 1, scores.rank())}));
}

Value CheckedTarget(Value target, Value prediction) {
  return WithShape(Checked(Cast(target, Widen(prediction).dtype()), ShapeOf(prediction)),
                   prediction.type().shape);
}

Value Reduce(Value losses, Reduction reduction) {
  return reduction == Reduction::kMean ? MeanAll(losses) : SumAll(losses);
}

Value Likelihood(Value scores, Value labels, const LikelihoodOptions& options,
                 Reduction reduction) {
  const Value log_probabilities = Op("LogSoftmax", {Widen(scores)}, {{"axis", options.class_axis}});
  const LikelihoodTerms terms = NegativeLogLikelihood(log_probabilities, labels, options);
  if (reduction == Reduction::kSum) return SumAll(terms.losses);
  const Value count = SumAll(terms.weights);
  return SumAll(terms.losses) / Where(Equal(count, 0), 1, count);
}

}  // namespace

Value CrossEntropyLoss(Value scores, Value labels, const LikelihoodOptions& options,
                       Reduction reduction) {
  return Likelihood(scores, CheckedLabels(labels, scores, options.class_axis), options, reduction);
}

Value CausalLmLoss(Value scores, Value labels, const LikelihoodOptions& options,
                   Reduction reduction) {
  // Moving the labels spares a copy of the scores, which are far larger.
  labels = CheckedLabels(labels, scores, options.class_axis);
  Ints pads(2 * labels.rank());
  if (!pads.empty()) pads.back() = 1;
  const Value padded = Op("Pad", {labels, pads, options.ignored_labels.front()});
  return Likelihood(scores, Slice(padded, -1, 1, SizeOf(padded, -1)), options, reduction);
}

Value MseLoss(Value prediction, Value target, Reduction reduction) {
  return Reduce(Pow(Widen(prediction) - CheckedTarget(target, prediction), 2), reduction);
}

Value L1Loss(Value prediction, Value target, Reduction reduction) {
  return Reduce(Abs(Widen(prediction) - CheckedTarget(target, prediction)), reduction);
}

Value BceWithLogitsLoss(Value logits, Value target, Reduction reduction) {
  // max(x, 0) - x t + log(1 + exp(-|x|)). Both kinks take the same side at 0, so they cancel.
  const Value x = Widen(logits);
  const Value t = CheckedTarget(target, logits);
  const Value positive = x > 0;
  return Reduce(x * Where(positive, 1 - t, -t) + Log(1 + Exp(Where(positive, -x, x))), reduction);
}

}  // namespace onnxgrad
