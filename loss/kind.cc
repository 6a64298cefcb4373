#include "loss/kind.h"

#include "base/dim.h"
#include "base/dtype.h"

namespace onnxgrad {

const std::map<std::string, LossType>& LossNames() {
  static const auto& names = *[] {
    auto* all = new std::map<std::string, LossType>{{"none", LossType::kNone}};
    for (const LossKind& kind : AllLossKinds()) all->emplace(kind.name, kind.type);
    return all;
  }();
  return names;
}

int64_t DefaultClassAxis(const Shape& scores) {
  if (scores.size() != 3) return scores.size() < 2 ? 0 : 1;
  // [batch, sequence, classes] and [batch, classes, length] are both common.
  return scores[1].constant() && (!scores[2].constant() || Same(scores[1], scores[2])) ? 1 : 2;
}

bool IsClassAxisInDoubt(const Shape& declared, const Shape& inferred) {
  return declared.size() == 3 && inferred.size() == 3 &&
         ((declared[1].constant() && declared[2].constant()) ||
          !inferred[DefaultClassAxis(declared)].constant());
}

Reduction LossContext::ChooseReduction() const {
  const Reduction reduction = options.reduction.value_or(Reduction::kMean);
  settings["reduction"] = SpellingOf(reduction);
  return reduction;
}

absl::StatusOr<Value> LossContext::Target(const std::string& name,
                                          const std::function<Type(const Type&)>& type_for) const {
  const Type type = type_for ? type_for(prediction().type()) : prediction().type();
  const Type declared = type_for ? type_for(given[0].type) : given[0].type;  // In the user's names.
  if (given.size() == 1) {
    inputs.push_back(
        {name, prediction().arena()->NewInput(type, name), declared, Role::kLossInput});
    return inputs.back().value;
  }
  const Value target = given[1].value;
  const bool is_kind = IsFloat(type.dtype) ? IsNumeric(target.dtype()) : IsInteger(target.dtype());
  if (is_kind && IsTensor(target.type()) && !ShapesDiffer(target.type().shape, type.shape))
    return target;
  return Refusal("for ", Describe(prediction()), ", the loss needs ", name, " of ", declared,
                 ", but the second --loss-input is ", Describe(target), ".");
}

absl::StatusOr<int64_t> LossContext::ChooseClassAxis(bool over_sequences) const {
  const Value scores = prediction();
  const std::string name = SpellingOf(options.loss);
  const int64_t rank = std::ssize(given[0].type.shape.value_or(Shape()));
  if (!scores.has_rank() || rank < (over_sequences ? 2 : 1)) {
    return Refusal("--loss ", name, " needs scores with ",
                   over_sequences ? "a sequence axis and " : "", "a class axis, but gets ",
                   Describe(scores), ". Choose another --loss or --loss-input.");
  }
  if (over_sequences && scores.dim(-2).Is(1)) {
    return Refusal(Describe(scores),
                   " has the scores of one position, so no next label is left to learn. Export the "
                   "model with the scores of all positions; in GenAI, without prune_lm_head.");
  }
  int64_t axis = over_sequences || rank == 1 ? rank - 1 : 1;
  const std::optional<Probabilities> found = FindProbabilities(scores);
  if (options.class_axis) {
    axis = *options.class_axis < 0 ? *options.class_axis + rank : *options.class_axis;
    if (axis < (over_sequences ? rank - 1 : 0) || axis >= rank) {
      return Refusal("--class-axis ", *options.class_axis,
                     over_sequences ? Text(" is not the last axis, which ", name, " takes, of ")
                                    : " is no axis of ",
                     Describe(scores), ".");
    }
  } else if (found && found->axis && !over_sequences) {
    axis = *found->axis;
  } else if (rank == 3 && !over_sequences) {
    Shape declared = unpinned_shape(given[0].name).value_or(Shape());
    declared.resize(3);
    axis = DefaultClassAxis(declared);
    if (IsClassAxisInDoubt(declared, scores.shape())) {
      warnings.push_back(Text("the classes of ", Describe(scores), " are taken to lie on axis ",
                              axis, ". If they do not, give --class-axis ", 3 - axis, "."));
    }
  }
  if (found && found->axis && found->axis != axis) {
    warnings.push_back(Text("the loss takes the classes on axis ", axis, ", but the model's ",
                            found->activation, " runs along axis ", *found->axis,
                            ". Check the loss and its axis."));
  }
  if (scores.dim(axis).Is(1)) {
    warnings.push_back(Text(
        Describe(scores), " has one class on axis ", axis,
        ", so this loss is always zero. For one score of yes or no, use --loss bce-with-logits."));
  }
  settings["class_axis"] = axis;
  return axis;
}

Value LossContext::RawScores(Activation own) const {
  const std::optional<Probabilities> found = FindProbabilities(prediction());
  if (!found) {
    if (const Value scores = ActivatedBefore(prediction())) {
      warnings.push_back(
          Text(Quote(given[0].name),
               " is made from the result of a Softmax or Sigmoid, and the loss applies its own on "
               "top. To read the raw scores instead, give --loss-input ",
               AsArgument(scores.def()->name), "."));
    }
    return prediction();
  }
  settings["activation"] = ToString(found->activation);
  settings["reads"] = given[0].name;
  if (found->scores) settings["raw_scores"] = found->source.def()->name;
  const bool is_binary = own == Activation::kSigmoid;
  if (!found->scores) {
    warnings.push_back(
        Text(Quote(given[0].name), " holds probabilities from a ", found->activation,
             ", which have no raw scores of their own. The loss is that of the probabilities, so "
             "an example for which they round to 0 or 1 gives no gradient."));
  } else if (is_binary != (found->activation == Activation::kSigmoid)) {
    warnings.push_back(Text(
        "the model ends in a ", found->activation, ", and the loss is that of its probabilities",
        is_binary ? "" : " divided by their sum", ". The usual loss for such a model is --loss ",
        is_binary ? "cross-entropy." : "bce-with-logits."));
  }
  return is_binary ? ScoresForSigmoid(*found, prediction())
                   : ScoresForSoftmax(*found, prediction());
}

absl::StatusOr<Value> LossContext::ApplyToLabels(Value (*loss)(Value, Value,
                                                               const CrossEntropyOptions&),
                                                 bool over_sequences) const {
  ASSIGN_OR_RETURN(const int64_t axis, ChooseClassAxis(over_sequences));
  const auto labels_for = [axis](const Type& scores) {
    Shape shape = scores.shape.value_or(Shape());
    shape.erase(shape.begin() + axis);
    return TensorType(DType::kInt64, shape);
  };
  ASSIGN_OR_RETURN(const Value labels, Target("labels", labels_for));
  CrossEntropyOptions chosen{.class_axis = axis,
                             .label_smoothing = options.label_smoothing.value_or(0),
                             .reduction = ChooseReduction()};
  if (options.ignore_index) chosen.ignored_labels = {*options.ignore_index};
  settings["ignored_labels"] = chosen.ignored_labels;
  settings["label_smoothing"] = chosen.label_smoothing;
  return loss(RawScores(Activation::kSoftmax), labels, chosen);
}

}  // namespace onnxgrad
