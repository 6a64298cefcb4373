// The losses of onnxgrad/blocks.h.

#include "blocks/indexing.h"
#include "blocks/likelihood.h"
#include "blocks/nodes.h"
#include "blocks/normalize.h"
#include "ir/dim.h"
#include "ir/dtype.h"
#include "onnxgrad/blocks.h"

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
  Shape expected = scores.shape();
  if (axis < std::ssize(expected)) expected.erase(expected.begin() + axis);
  if (!AnyPoisoned({labels, scores}) &&
      (!IsInteger(labels.dtype()) || ShapesDiffer(labels.type().shape, expected))) {
    return scores.builder().Fail(Text("for ", Describe(scores), " with the classes on axis ", axis,
                                      ", the labels must be ", TensorType(DType::kInt64, expected),
                                      ", but are ", Describe(labels), "."));
  }
  return Checked(Cast(labels, DType::kInt64),
                 JoinSizes(scores.builder(),
                           {ShapeOf(scores, 0, axis), ShapeOf(scores, axis + 1, scores.rank())}));
}

Value CheckedTarget(Value target, Value prediction) {
  if (ShapesDiffer(target.type().shape, prediction.type().shape)) {
    return prediction.builder().Fail(Text("the target ", Describe(target),
                                          " must have the shape of the prediction ",
                                          Describe(prediction), "."));
  }
  return WithShape(Checked(Cast(target, Widen(prediction).dtype()), ShapeOf(prediction)),
                   prediction.type().shape);
}

Value Reduce(Value losses, Reduction reduction) {
  if (reduction == Reduction::kNone) return losses;
  return reduction == Reduction::kMean ? MeanAll(losses) : SumAll(losses);
}

Value Likelihood(Value scores, Value labels, const CrossEntropyOptions& options) {
  const int64_t axis = scores.axis(options.class_axis);
  const Value weights = options.class_weights;
  if (weights && ShapesDiffer(weights.type().shape, Shape{scores.dim(axis)})) {
    return scores.builder().Fail(Text("there must be one weight for each of the ", scores.dim(axis),
                                      " classes, but the weights are ", weights.type(), "."));
  }
  const Value log_probabilities = Op("LogSoftmax", {Widen(scores)}, {{"axis", axis}});
  const LikelihoodTerms terms = NegativeLogLikelihood(log_probabilities, labels,
                                                      {.class_axis = axis,
                                                       .ignored_labels = options.ignored_labels,
                                                       .class_weights = weights,
                                                       .label_smoothing = options.label_smoothing});
  if (options.reduction != Reduction::kMean) return Reduce(terms.losses, options.reduction);
  const Value count = SumAll(terms.weights);
  return SumAll(terms.losses) / Where(Equal(count, 0), 1, count);
}

}  // namespace

int64_t DefaultClassAxis(const Shape& scores) {
  if (scores.size() != 3) return scores.size() < 2 ? 0 : 1;
  // [batch, sequence, classes] and [batch, classes, length] are both common.
  return scores[1].constant() && (!scores[2].constant() || Same(scores[1], scores[2])) ? 1 : 2;
}

Value CrossEntropyLoss(Value scores, Value labels, const CrossEntropyOptions& options) {
  return Likelihood(scores, CheckedLabels(labels, scores, options.class_axis), options);
}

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

Value MseLoss(Value prediction, Value target, Reduction reduction) {
  return Reduce(Pow(Widen(prediction) - CheckedTarget(target, prediction), 2), reduction);
}

Value L1Loss(Value prediction, Value target, Reduction reduction) {
  return Reduce(Abs(Widen(prediction) - CheckedTarget(target, prediction)), reduction);
}

Value BceWithLogitsLoss(Value logits, Value target, Reduction reduction,
                        const BceWeights& weights) {
  // max(x, 0) - x t + log(1 + exp(-|x|)). Both kinks take the same side at 0, so they cancel.
  const Value x = Widen(logits);
  const Value t = CheckedTarget(target, logits);
  const Value positive = x > 0;
  const Value tail = Log(1 + Exp(Where(positive, -x, x)));
  Value losses = x * Where(positive, 1 - t, -t) + tail;
  if (weights.pos_weight) {
    const Value minus_log_sigmoid = tail - Where(positive, 0, x);
    losses = losses + (Cast(weights.pos_weight, x.dtype()) - 1) * t * minus_log_sigmoid;
  }
  if (weights.weight) losses = losses * Cast(weights.weight, x.dtype());
  return Reduce(losses, reduction);
}

}  // namespace onnxgrad
