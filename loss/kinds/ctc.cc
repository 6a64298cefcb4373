// Connectionist temporal classification: the likelihood of a text, summed over all ways to align it
// with the frames. The states are the text's labels, with a blank before each and after the last.

#include <limits>

#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/guards.h"
#include "blocks/indexing.h"
#include "blocks/likelihood.h"
#include "blocks/nodes.h"
#include "blocks/normalize.h"
#include "loss/kind.h"
#include "loss/pooling.h"
#include "loss/terms.h"

namespace onnxgrad {
namespace {

// Stands for the logarithm of zero, which would give NaN for a gradient.
constexpr double kImpossible = -1e30;

// Each row moved to the right by `count`, with `filler` in the places that are left.
Value Shifted(Value rows, int64_t count, const Operand& filler) {
  const Value padded = Op("Pad", {rows, Ints{0, count, 0, 0}, filler});
  return WithShape(Slice(padded, 1, 0, -count), rows.type().shape);
}

Value LogSumOf(const Values& terms) {
  Values stack;
  for (const Value term : terms) stack.push_back(Unsqueeze(term, {0}));
  return Op("ReduceLogSumExp", {Concat(stack, 0), Ints{0}}, {{"keepdims", 0}});
}

// The class of each state. The last column of `labels` is padding, and any other may be.
Value StatesOf(Value labels, Value is_label, int64_t blank, Value classes) {
  const Value is_class = (labels >= 0) & (labels < classes) & Not(Equal(labels, blank));
  const Value checked =
      Where(is_class, labels, blank) +
      ZeroIfAll(is_class | Not(is_label), "loss/each_label_must_be_a_class_but_the_blank");
  const Value count = Op("CumSum", {Cast(is_label, DType::kInt64), labels.builder().Index(1)});
  const Value blanks = FullLike(labels, static_cast<double>(blank));
  const Value text =
      Op("ScatterElements",
         {blanks, Where(is_label, count, SizeOf(labels, 1)) - 1, Where(is_label, checked, blank)},
         {{"axis", 1}});
  return Reshape(Concat({Unsqueeze(blanks, {2}), Unsqueeze(text, {2})}, 2),
                 {SizeOf(labels, 0), SizeOf(labels, 1) * 2});
}

// [batch, states]: the logarithm of the probability of ending in each. A path skips the frames
// where `is_real` is given and false.
Value Aligned(Value log_probabilities, Value states, Value is_real) {
  const Value chosen =
      Expand(Unsqueeze(states, {1}), {ShapeOf(log_probabilities, 0, 2), SizeOf(states, 1)});
  const Value emitted =
      Max(Op("GatherElements", {log_probabilities, chosen}, {{"axis", 2}}), kImpossible);
  const Value impossible = states.builder().Scalar(kImpossible, emitted.dtype());
  // A path may leap over a blank, except between equal labels.
  const Value barred = Where(Equal(states, Shifted(states, 2, -1)), impossible, 0);
  const Value start =
      Expand(Where(Equal(Iota(SizeOf(states, 1)), 0), 0, impossible), {ShapeOf(states)});
  const auto advance = [&](Value frame, const Values& before) {
    const Value reached = LogSumOf(
        {before[0], Shifted(before[0], 1, impossible), Shifted(before[0], 2, impossible) + barred});
    Value after = reached + Gather(emitted, frame, 1);
    if (is_real) after = Where(Unsqueeze(Gather(is_real, frame, 1), {1}), after, before[0]);
    return Values{WithShape(after, states.type().shape)};
  };
  return Repeat(SizeOf(emitted, 1), {WithShape(start, states.type().shape)}, advance)[0];
}

absl::StatusOr<Value> Ctc(const LossContext& context) {
  const Options& options = context.options;
  const Value given = context.prediction();
  const int64_t blank = options.blank.value_or(0);
  if (!given.has_rank() || given.rank() != 3) {
    return Refusal("`--loss ctc` needs scores [batch, time, classes], but gets ", Describe(given),
                   ". Choose another `--loss` or `--loss-input`.");
  }
  if (AtMost(given.dim(2), blank))
    return Refusal("`--blank ", blank, "` is none of the classes of ", Describe(given), ".");
  const int64_t example_axis = ExampleAxis(given, context.inputs);
  const auto labels_for = [example_axis](const Type& scores) {
    return TensorType(DType::kInt64, Shape{scores.shape.value_or(Shape(2))[example_axis], Dim()});
  };
  ASSIGN_OR_RETURN(Value labels, context.Target("labels", labels_for));
  const Ints ignored =
      options.ignore_index ? Ints{*options.ignore_index} : CrossEntropyOptions().ignored_labels;
  context.settings["blank"] = blank;
  context.settings["example_axis"] = example_axis;
  context.settings["ignored_labels"] = ignored;

  Value scores = Widen(ExamplesFirst(context.RawScores(Activation::kSoftmax), example_axis));
  if (AnyPoisoned({scores})) return scores;
  ASSIGN_OR_RETURN(const std::optional<Padding> padding,
                   FindPadding(scores, {1}, context.model, options.padding_mask));
  Value is_real;
  if (padding) {
    context.settings.merge(SettingsOf(*padding));
    // The Reshape makes a mask of another length a run-time error.
    is_real = Reshape(RealPositions(scores, *padding), {ShapeOf(scores, 0, 2)});
    scores = Where(Unsqueeze(is_real, {2}), scores, 0);
  }
  // The Reshape makes another number of rows a run-time error.
  labels = Op("Pad", {Cast(labels, DType::kInt64), Ints{0, 0, 0, 1}, ignored.front()});
  labels = Op("Reshape", {labels, Concat({SizeOf(scores, 0), SizeOf(labels, 1)}, 0)});
  const Value is_label = Not(IsIgnored(labels, ignored));
  const Value ends = Aligned(Op("LogSoftmax", {scores}, {{"axis", 2}}),
                             StatesOf(labels, is_label, blank, SizeOf(scores, 2)), is_real);

  // A path ends in the last label, or in the blank after it.
  const Value lengths = ReduceSum(Cast(is_label, DType::kInt64), {1});
  const auto at_end = [&](Value x) {
    return Op("GatherElements", {x, lengths * 2}, {{"axis", 1}});
  };
  Value losses = -LogSumOf({at_end(ends), at_end(Shifted(ends, 1, kImpossible))});
  losses = Where(losses > -kImpossible / 2, std::numeric_limits<double>::infinity(), losses);
  const Reduction reduction = context.ChooseReduction();
  if (reduction == Reduction::kMean) losses = losses / Max(Cast(lengths, losses.dtype()), 1);
  return Reduce(losses, reduction);
}

}  // namespace

LossKind CtcLossKind() {
  return {LossType::kCtc, "ctc", {"blank", "ignore_index", "reduction"}, Ctc};
}

}  // namespace onnxgrad
