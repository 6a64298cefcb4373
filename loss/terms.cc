#include "loss/terms.h"

#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "blocks/likelihood.h"
#include "blocks/nodes.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

// Runtimes do not check that dims of one name are equal, so a batch of another size would
// broadcast or be cut short without a word. A Reshape makes that a run-time error.
Value Checked(Value given, Value shape) {
  const bool is_checked = StaticDims(given.type().shape) && shape.constant_ints();
  return is_checked ? given : Op("Reshape", {given, shape}, {{"allowzero", 1}});
}

}  // namespace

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
  const LikelihoodOptions settings{axis, options.ignored_labels, weights, options.label_smoothing};
  const LikelihoodTerms terms = CrossEntropyTerms(scores, labels, settings);
  if (options.reduction == Reduction::kNone) return terms.losses;
  const Value sum = CrossEntropySum(terms.losses, scores, labels, settings);
  if (options.reduction == Reduction::kSum) return sum;
  const Value count = SumAll(terms.weights);
  return sum / Where(Equal(count, 0), 1, count);
}

}  // namespace onnxgrad
