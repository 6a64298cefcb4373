#include "loss/padding.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/dtype.h"
#include "blocks/guards.h"
#include "blocks/indexing.h"

namespace onnxgrad {
namespace {

using Form = Padding::Form;

// In the order of the enum, as the manifest spells them.
constexpr std::array kFormNames = {"marks_real", "marks_padding", "lengths"};

bool NameHas(const std::string& name, const char* part) {
  return absl::StrContains(absl::AsciiStrToLower(name), part);
}

bool IsNamedAsMaskOrLengths(const Port& input) {
  if (input.value.rank() == 1) return NameHas(input.name, "len");
  return NameHas(input.name, "mask") || NameHas(input.name, "padding");
}

// [batch, length], perhaps with further axes of size 1.
bool HasMaskShape(Value x) {
  const auto is_long = [](const Dim& dim) { return !dim.Is(1); };
  return x.rank() > 1 && std::count_if(x.shape().begin() + 1, x.shape().end(), is_long) <= 1;
}

Dim MaskLength(Value mask) { return Product(std::span(mask.shape()).subspan(1)); }

Value BeforeReshaping(Value x) {
  while (Producer(x) != nullptr && !x.def()->contents &&
         IsOneOf(Producer(x)->op_type,
                 {"Cast", "CastLike", "Expand", "Identity", "Reshape", "Unsqueeze"}))
    x = Producer(x)->inputs[0];
  return x;
}

// The number that fills all of `x`, if that shows.
std::optional<double> Filler(Value x) {
  x = BeforeReshaping(x);
  const Node* full = ProducerIf(x, "ConstantOfShape");
  if (full == nullptr) {
    // Value::constant_scalar would keep a float from training.
    const std::optional<Contents>& contents = x.def()->contents;
    if (!contents || contents->size() != 1) return std::nullopt;
    return IsFloat(x.dtype()) ? contents->front().real : x.constant_scalar();
  }
  if (!View(*full).has("value")) return 0;
  const auto* tensor = std::get_if<TensorPtr>(&full->attributes.at("value").content);
  const Contents first =
      tensor == nullptr ? Contents() : ReadElements(**tensor, 1).value_or(Contents());
  return first.empty() ? std::nullopt : first[0].real;
}

// Frameworks disagree on whether a mask is true at the real positions or at the padding, and so do
// the names. So this follows the mask to the nodes that apply it.
class MaskReading {
 public:
  std::optional<Form> Read(Value mask, Value features) {
    is_inverted_[mask.def()] = false;
    for (const Node* node : AllNodes({features})) {
      for (size_t i = 0; i < node->inputs.size(); ++i) {
        const auto found = is_inverted_.find(node->inputs[i].def());
        if (found != is_inverted_.end()) Visit(View(*node), i, found->second);
      }
    }
    if (marks_real_ == marks_padding_) return std::nullopt;
    return marks_real_ ? Form::kMarksReal : Form::kMarksPadding;
  }

  // Whether the mask that was read keeps positions from attention, which only padding does.
  bool hides_from_attention() const { return hides_from_attention_; }

 private:
  static constexpr double kHugelyNegative = -1e4;

  // The node's input `slot` is not zero where the mask is not, or if `inverted` where it is.
  void Visit(const NodeView& n, size_t slot, bool inverted) {
    const std::string& op = n.op_type();
    const auto pass_on = [&](bool inverts) { is_inverted_[n.y().def()] = inverted != inverts; };
    const auto conclude = [&](bool keeps) {
      (keeps != inverted ? marks_real_ : marks_padding_) = true;
    };
    // The other operand, if it is a constant, and else NaN.
    const double other = n.inputs().size() == 2 ? Filler(n.x(1 - slot)).value_or(NAN) : NAN;
    if (IsOneOf(op, {"Cast", "CastLike", "Expand", "Flatten", "Identity", "Not", "Reshape", "Slice",
                     "Squeeze", "Tile", "Transpose", "Unsqueeze"})) {
      if (slot == 0) pass_on(op == "Not");
    } else if ((op == "Equal" && (other == 0 || other == 1)) || (op == "Sub" && other == 1)) {
      pass_on(op == "Sub" || other == 0);
    } else if (IsOneOf(op, {"Greater", "Less"}) && slot == 0 && other >= 0 && other < 1) {
      pass_on(op == "Less");
    } else if (op == "Mul") {
      // A constant factor makes a bias of the mask, which hides the positions where it is not zero.
      hides_from_attention_ |= other <= kHugelyNegative;
      if (!std::isnan(other)) return pass_on(false);
      conclude(/*keeps=*/true);
    } else if (op == "Add" && std::isnan(other) && IsFloat(n.y().dtype())) {
      pass_on(false);  // To scores, or to a causal mask.
    } else if (op == "Softmax") {
      conclude(/*keeps=*/false);
    } else if (op == "Where" && slot == 0) {
      const std::optional<double> if_true = Filler(n.x(1));
      const std::optional<double> if_false = Filler(n.x(2));
      // A computed branch is what is kept. Of two constants, the larger is.
      if (if_true != if_false) conclude(!if_true || (if_false && *if_true > *if_false));
      hides_from_attention_ |=
          std::min(if_true.value_or(0), if_false.value_or(0)) <= kHugelyNegative;
    }
  }

  absl::flat_hash_map<const ValueDef*, bool> is_inverted_;
  bool marks_real_ = false;
  bool marks_padding_ = false;
  bool hides_from_attention_ = false;
};

// Whether a recurrent layer stops at these numbers, or only the positions below them are kept.
bool CountsPositions(Value numbers, Value x) {
  constexpr size_t kSequenceLengths = 4;
  return std::ranges::any_of(AllNodes({x}), [&](const Node* node) {
    const NodeView n = View(*node);
    const auto reads = [&](size_t slot) {
      return n.x(slot) && Identical(BeforeReshaping(n.x(slot)), numbers);
    };
    const std::string& op = node->op_type;
    if (IsOneOf(op, {"LSTM", "GRU", "RNN"})) return reads(kSequenceLengths);
    const bool is_below = (op == "Less" && reads(1)) || (op == "Greater" && reads(0));
    const bool is_rest = (op == "GreaterOrEqual" && reads(1)) || (op == "LessOrEqual" && reads(0));
    return (is_below || is_rest) && n.y().has_rank() && n.y().rank() > 1 &&
           MaskReading().Read(n.y(), x) == (is_below ? Form::kMarksReal : Form::kMarksPadding);
  });
}

// By its name, or by what the model does with it.
bool IsMaskOrLengths(const Port& input, Value x) {
  const Value value = input.value;
  if (!IsTensor(input.type) || !value.has_rank() || value.rank() == 0) return false;
  if (IsNamedAsMaskOrLengths(input)) return true;
  if (value.rank() == 1) return IsInteger(value.dtype()) && CountsPositions(value, x);
  MaskReading reading;
  // Token ids that are compared with the id of padding make a mask too, but are none.
  return !IsInteger(value.dtype()) && HasMaskShape(value) && reading.Read(value, x) &&
         reading.hides_from_attention();
}

std::optional<Form> FormOf(const std::string& name, Value value, Value x) {
  if (value.rank() == 1)
    return IsInteger(value.dtype()) ? std::optional(Form::kLengths) : std::nullopt;
  if (!HasMaskShape(value)) return std::nullopt;
  // As the tokenizers of Hugging Face make it.
  if (name.ends_with("attention_mask") && IsInteger(value.dtype())) return Form::kMarksReal;
  if (const std::optional<Form> form = MaskReading().Read(value, x)) return form;
  return NameHas(name, "pad") ? std::nullopt : std::optional(Form::kMarksReal);
}

// The lengths that the model's inputs have, beside their batch.
Shape InputLengths(const Ports& inputs) {
  Shape lengths;
  for (const Port& input : inputs) {
    if (input.value.has_rank() && input.value.rank() > 1)
      lengths.insert(lengths.end(), input.value.shape().begin() + 1, input.value.shape().end());
  }
  return lengths;
}

// Sets `axis` and `frames`, if the positions that the padding counts can be found in `x`.
bool Locate(Padding& padding, Value x, const Ints& axes, const Ports& inputs) {
  const bool is_mask = padding.form != Form::kLengths;
  const Shape lengths = InputLengths(inputs);
  std::vector<Padding> fitting;
  for (const int64_t axis : axes) {
    padding.axis = axis;
    padding.frames.reset();
    const Dim size = x.dim(axis);
    for (const Dim& length : lengths) {
      if (!length.constant() && !Same(size, length) && !padding.frames)
        padding.frames = AsStridedLength(size, length);
    }
    const auto is_size = [&size](const Dim& length) { return Same(size, length); };
    const Dim covered = is_mask ? MaskLength(padding.value) : Dim();
    // A mask's dim may have another name than the equal one of the data.
    const bool may_be_equal = is_mask && axes.size() == 1 && !Differ(size, covered) &&
                              !absl::StrContains(size.ToString(), "//");
    if (is_mask &&
        (is_size(covered) || (may_be_equal && padding.frames && padding.frames->keeps_length())))
      padding.frames.reset();
    if (padding.frames || may_be_equal ||
        (is_mask ? is_size(covered) : std::ranges::any_of(lengths, is_size)))
      fitting.push_back(padding);
  }
  if (fitting.size() == 1) padding = fitting[0];
  return fitting.size() == 1;
}

absl::Status Unclear(Value x, const std::string& cause) {
  return Refusal(
      "cannot tell which positions of ", Describe(x), " are padding: ", cause,
      ". With `--padding-mask`, name a tensor of the model that is not zero at the real ",
      "positions, [batch, length], or that counts them, [batch]. If no batch will be ",
      "padded, give `--padding-mask none`.");
}

absl::StatusOr<Padding> NamedPadding(Value x, const Ints& axes, const ImportedModel& model,
                                     const std::string& name) {
  const auto found = model.values.find(name);
  if (found == model.values.end() || !found->second) {
    return UnknownName("`--padding-mask`: the model has no tensor ", Quote(name), ".",
                       DidYouMean(name, model.names()));
  }
  const Value value = found->second;
  const int64_t rank = IsTensor(value.type()) && value.has_rank() ? value.rank() : 0;
  if (rank == 0 || !(rank == 1 ? IsInteger(value.dtype()) : HasMaskShape(value)))
    return Unclear(x, Text(Describe(value), " is neither a mask nor lengths"));
  Padding padding{name, value, FormOf(name, value, x).value_or(Form::kMarksReal)};
  const bool is_input = std::ranges::count(model.inputs, name, &Port::name) > 0;
  if (!Locate(padding, x, axes, model.inputs)) {
    if (axes.size() > 1 || rank > 1 || is_input)
      return Unclear(x, Text("none of its axes is known to follow ", Describe(value)));
    padding.axis = axes[0];
  }
  // Lengths that the model has computed are taken for those of its frames.
  if (rank == 1 && !is_input) padding.frames.reset();
  return padding;
}

}  // namespace

absl::StatusOr<std::optional<Padding>> FindPadding(Value x, const Ints& axes,
                                                   const ImportedModel& model,
                                                   const std::string& named) {
  if (named == "none" || axes.empty()) return std::nullopt;
  if (!named.empty()) return NamedPadding(x, axes, model, named);
  const ValueSet needed = NeededValues({x});
  std::vector<Padding> fitting;
  std::optional<Port> unexplained;
  for (const Port& input : model.inputs) {
    if (!IsMaskOrLengths(input, x)) continue;
    const std::optional<Form> form = FormOf(input.name, input.value, x);
    Padding padding{input.name, input.value, form.value_or(Form::kMarksReal)};
    const bool is_read = needed.contains(input.value.def());
    if (form && Locate(padding, x, axes, model.inputs)) {
      // What the features do not read may belong to another tower of the model.
      if (is_read || padding.form == Form::kLengths || padding.frames ||
          Same(MaskLength(input.value), x.dim(padding.axis)))
        fitting.push_back(padding);
    } else if (is_read) {
      unexplained = input;
    }
  }
  const auto keep_best = [&fitting](const auto& is_better) {
    if (std::ranges::any_of(fitting, is_better)) std::erase_if(fitting, std::not_fn(is_better));
  };
  keep_best([&](const Padding& p) { return needed.contains(p.value.def()); });
  keep_best([&](const Padding& p) { return Same(MaskLength(p.value), x.dim(p.axis)); });
  keep_best([](const Padding& p) { return p.name == "decoder_attention_mask"; });
  keep_best([](const Padding& p) { return p.name == "attention_mask"; });
  if (fitting.size() > 1)
    return Unclear(x, Text(Quote(fitting[0].name), " and ", Quote(fitting[1].name), " both fit"));
  if (fitting.size() == 1) return fitting[0];
  if (!unexplained) return std::nullopt;
  return Unclear(x, Text("the model reads ", Describe(unexplained->value),
                         ", but how that marks them does not show"));
}

Value RealPositions(Value x, const Padding& padding) {
  const Value size = SizeOf(x, padding.axis);
  const Value given = padding.value.rank() > 2 ? Op("Flatten", {padding.value}) : padding.value;
  const auto to_frames = [&padding](Value samples) {
    if (!padding.frames) return samples;
    const auto [factor, offset, divisor] = *padding.frames;
    const Value reach = samples * factor + offset;
    return Where(reach < 0, 0, reach) / divisor;
  };
  if (padding.form == Form::kLengths)
    return Iota(size) < Unsqueeze(to_frames(Cast(given, DType::kInt64)), {1});
  const Value marks = Cast(given, DType::kBool);
  const Value is_real = padding.form == Form::kMarksReal ? marks : Not(marks);
  if (!padding.frames) return is_real;
  const Value count =
      ReduceSum(Cast(is_real, DType::kInt64), {1}) + ZeroIfPaddedOnRight(is_real, padding.name);
  // Only the run tells whether a mask with a dim of its own covers the samples or the frames.
  return Iota(size) < Where(Equal(SizeOf(given, 1), size), count, to_frames(count));
}

Settings SettingsOf(const Padding& padding) {
  Settings settings = {{"mask", padding.name},
                       {"mask_form", kFormNames.at(static_cast<size_t>(padding.form))},
                       {"mask_axis", padding.axis}};
  if (const std::optional<StridedLength>& frames = padding.frames)
    settings["mask_frames"] = Ints{frames->factor, frames->offset, frames->divisor};
  return settings;
}

Padding PaddingFrom(const Settings& settings, int64_t usual_axis) {
  Padding padding{.name = std::get<std::string>(settings.at("mask")), .axis = usual_axis};
  if (!settings.contains("mask_form")) return padding;
  padding.axis = std::get<int64_t>(settings.at("mask_axis"));
  for (const Form form : {Form::kMarksPadding, Form::kLengths}) {
    if (settings.at("mask_form") == Setting(kFormNames.at(static_cast<size_t>(form))))
      padding.form = form;
  }
  if (settings.contains("mask_frames")) {
    const auto& numbers = std::get<Ints>(settings.at("mask_frames"));
    padding.frames = {numbers.at(0), numbers.at(1), numbers.at(2)};
  }
  return padding;
}

}  // namespace onnxgrad
