#include "loss/kind.h"

#include <algorithm>

#include "base/dim.h"
#include "base/dtype.h"
#include "loss/feature_axis.h"

namespace onnxgrad {
namespace {

// Whether a node on the way to `output` makes this size, or the rank, depend on the data.
bool FollowsFromData(Value output, const Dim& size) {
  return std::ranges::any_of(AllNodes({output}), [&size](const Node* node) {
    if (!IsOneOf(node->op_type, {"Compress", "NonZero", "Resize", "Squeeze"})) return false;
    const Value result = node->outputs[0];
    if (node->Is("Squeeze")) return !result.has_rank();
    return result.has_rank() &&
           std::ranges::any_of(result.shape(), [&size](const Dim& dim) { return Same(dim, size); });
  });
}

// Exporters give an output's dim the name of an input's even behind a stride or a flattening. The
// loss's input must not take that name over, or a right batch would be refused.
Type InUsersNames(const Port& output, const Ports& inputs) {
  Type type = output.type;
  if (!type.shape) return type;
  const Shape sizes = output.value.type().shape.value_or(Shape(type.shape->size()));
  for (size_t axis = 0; axis < std::min(type.shape->size(), sizes.size()); ++axis) {
    Dim& label = (*type.shape)[axis];
    const Dim& inferred = sizes[axis];
    const auto has_label = [&label](const Port& input) {
      return std::ranges::any_of(input.type.shape.value_or(Shape()),
                                 [&label](const Dim& dim) { return Same(dim, label); });
    };
    if (label.constant() || std::ranges::none_of(inputs, has_label)) continue;
    const std::optional<StridedLength> strided = AsStridedLength(inferred, label);
    if (strided ? !strided->keeps_length() : IsPolynomial(inferred)) label = inferred;
    if (!IsResolved(inferred) && FollowsFromData(output.value, inferred)) label = Dim();
  }
  return type;
}

}  // namespace

const std::map<std::string, LossType>& LossNames() {
  static const auto& names = *[] {
    auto* all = new std::map<std::string, LossType>{{"none", LossType::kNone}};
    for (const LossKind& kind : AllLossKinds()) all->emplace(kind.name, kind.type);
    return all;
  }();
  return names;
}

Reduction LossContext::ChooseReduction() const {
  const Reduction reduction = options.reduction.value_or(Reduction::kMean);
  settings["reduction"] = SpellingOf(reduction);
  return reduction;
}

absl::StatusOr<Value> LossContext::Target(const std::string& name,
                                          const std::function<Type(const Type&)>& type_for) const {
  const Type type = type_for ? type_for(prediction().type()) : prediction().type();
  const Type labelled = InUsersNames(given[0], model.inputs);
  const Type declared = type_for ? type_for(labelled) : labelled;
  if (given.size() == 1) {
    // The name is only our choice, so it yields to one of the model's outputs.
    std::string free_name = name;
    while (std::ranges::count(model.outputs, free_name, &Port::name) > 0)
      free_name.insert(0, "true_");
    inputs.push_back(
        {free_name, prediction().arena()->NewInput(type, free_name), declared, Role::kLossInput});
    return inputs.back().value;
  }
  const Value target = given[1].value;
  const bool is_kind = IsFloat(type.dtype) ? IsNumeric(target.dtype()) : IsInteger(target.dtype());
  if (is_kind && IsTensor(target.type()) && !ShapesDiffer(target.type().shape, type.shape))
    return target;
  return Refusal("for ", Describe(prediction()), ", the loss needs ", name, " of ", declared,
                 ", but the second `--loss-input` is ", Describe(target), ".");
}

absl::StatusOr<int64_t> LossContext::ChooseClassAxis(bool over_sequences) const {
  const Value scores = prediction();
  const std::string name = SpellingOf(options.loss);
  const int64_t rank = std::ssize(given[0].type.shape.value_or(Shape()));
  if (!scores.has_rank() || rank < (over_sequences ? 2 : 1)) {
    return Refusal("`--loss ", name, "` needs scores with ",
                   over_sequences ? "a sequence axis and " : "", "a class axis, but gets ",
                   Describe(scores), ". Choose another `--loss` or `--loss-input`.");
  }
  if (over_sequences && scores.dim(-2).Is(1)) {
    return Refusal(Describe(scores),
                   " has the scores of one position, so no next label is left to learn. Export the "
                   "model with the scores of all positions; in GenAI, without prune_lm_head.");
  }
  int64_t axis = rank - 1;
  const std::optional<Probabilities> found = FindProbabilities(scores);
  if (options.class_axis) {
    axis = *options.class_axis < 0 ? *options.class_axis + rank : *options.class_axis;
    if (axis < (over_sequences ? rank - 1 : 0) || axis >= rank) {
      return Refusal("`--class-axis` ", *options.class_axis,
                     over_sequences ? Text(" is not the last axis, which ", name, " takes, of ")
                                    : " is no axis of ",
                     Describe(scores), ".");
    }
  } else if (found && found->axis && !over_sequences) {
    axis = *found->axis;
  } else if (!over_sequences) {
    const std::optional<int64_t> told =
        ClassAxis(scores, unpinned_shape(given[0].name).value_or(Shape()));
    if (!told) {
      return Refusal("neither the last layer nor the sizes tell which axis of ", Describe(scores),
                     " holds the classes. Give `--class-axis 1` if they come first, or else ",
                     "`--class-axis ", rank - 1, "`.");
    }
    axis = *told;
  }
  if (found && found->axis && found->axis != axis) {
    return Refusal("the loss takes the classes on axis ", axis, ", but the model's ",
                   found->activation, " runs along axis ", *found->axis,
                   ". Choose another `--loss` or `--class-axis`, or name the raw scores with ",
                   "`--loss-input`.");
  }
  if (scores.dim(axis).Is(1)) {
    return Refusal(
        Describe(scores), " has one class on axis ", axis,
        ", so this loss would always be zero. For one score of yes or no, use ",
        "`--loss bce-with-logits`. If the classes lie on another axis, give `--class-axis`.");
  }
  settings["class_axis"] = axis;
  return axis;
}

Value LossContext::RawScores(Activation own) const {
  const std::optional<Probabilities> found = FindProbabilities(prediction());
  if (!found) {
    if (const Value scores = ActivatedBefore(prediction())) {
      const std::string cause =
          Text(Quote(given[0].name),
               " is made from the result of a Softmax or Sigmoid, and the loss applies its own on "
               "top. To read the raw scores instead, give `--loss-input ",
               AsArgument(scores.def()->name), "`.");
      if (options.loss_inputs.empty()) {
        return scores.builder().Fail(
            Text(cause, " If that is meant, give `--loss-input ", AsArgument(given[0].name), "`."));
      }
      warnings.push_back(cause);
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
        is_binary ? "" : " divided by their sum", ". The usual loss for such a model is `--loss ",
        is_binary ? "cross-entropy`." : "bce-with-logits`."));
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
