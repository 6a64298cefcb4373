#include "loss/objective.h"

#include <algorithm>
#include <ranges>

#include "base/dim.h"
#include "base/dtype.h"
#include "base/random_tensor.h"
#include "loss/output_summary.h"
#include "onnxgrad/blocks.h"

namespace onnxgrad {
namespace {

// An output keeps the names that the user gave its dims.
absl::StatusOr<Port> FindTensor(const ImportedModel& model, const std::string& name,
                                const char* option) {
  if (const auto port = std::ranges::find(model.outputs, name, &Port::name);
      port != model.outputs.end()) {
    return *port;
  }
  if (const auto found = model.values.find(name); found != model.values.end() && found->second) {
    return MakePort(name, found->second, Role::kOutput);
  }
  return UnknownName(option, ": the model has no tensor ", Quote(name), ".",
                     DidYouMean(name, model.names()));
}

absl::StatusOr<Ports> FindTensors(const ImportedModel& model, const std::vector<std::string>& names,
                                  const char* option) {
  Faults faults;
  Ports ports;
  for (const std::string& name : names) {
    const absl::StatusOr<Port> port = FindTensor(model, name, option);
    faults.Add(port.status());
    if (port.ok()) ports.push_back(*port);
  }
  RETURN_IF_ERROR(faults.status());
  return ports;
}

// scikit-learn's classifiers hand out their probabilities as a list of maps.
Port WithoutZipMap(Port port) {
  const Node* node = Producer(SkipCopies(port.value));
  return node != nullptr && node->op_type == "ZipMap"
             ? MakePort(node->inputs[0].def()->name, node->inputs[0], port.role)
             : port;
}

absl::StatusOr<Ports> LossInputs(const ImportedModel& model, const Options& options) {
  if (!options.loss_inputs.empty()) {
    ASSIGN_OR_RETURN(Ports named, FindTensors(model, options.loss_inputs, "`--loss-input`"));
    if (!options.custom_loss) named[0] = WithoutZipMap(named[0]);
    return named;
  }
  if (options.custom_loss) return model.outputs;
  if (model.outputs.empty())
    return Refusal("the model has no output. Name a tensor with `--loss-input`.");
  if (options.loss == LossType::kNone && options.loss_model.empty()) return Ports{model.outputs[0]};
  // A classifier's label, or any other output that holds no floats, cannot be what a loss reads.
  Ports outputs;
  std::ranges::transform(model.outputs, std::back_inserter(outputs), WithoutZipMap);
  Ports floats = outputs;
  std::erase_if(floats,
                [](const Port& port) { return IsTyped(port.type) && !IsFloat(port.type.dtype); });
  if (floats.size() == 1) return floats;
  if (floats.empty() || outputs.size() == 1) return Ports{outputs[0]};
  return Refusal("the loss reads one tensor, but the model has ", Count(outputs.size(), "output"),
                 ":", ExplainOutputChoice(outputs));
}

bool HoldsOneFloat(const Type& type) {
  return IsTensor(type) && IsFloat(type.dtype) && type.shape && Product(*type.shape).Is(1);
}

absl::StatusOr<Port> ModelsOwnLoss(const Ports& given, const ImportedModel& model,
                                   const Options& options) {
  if (given.size() > 1)
    return BadOption("`--loss-input` names several tensors, so it needs a `--loss` to read them.");
  if (HoldsOneFloat(given[0].type)) return given[0];
  std::string advice = "Choose a loss with `--loss` (";
  for (const LossKind& kind : AllLossKinds()) advice += Text(kind.name, ", ");
  advice += "or an ONNX file).";
  const auto scalar = std::ranges::find_if(model.outputs, HoldsOneFloat, &Port::type);
  if (scalar != model.outputs.end())
    advice += Text(" If ", Quote(scalar->name), " is the loss, give `--loss-input ",
                   AsArgument(scalar->name), "`.");
  return Refusal("no `--loss` is given, so ",
                 options.loss_inputs.empty() ? "the first output" : "the `--loss-input`",
                 " must be the loss. But ", Quote(given[0].name),
                 " is no scalar of a float type: it is ", given[0].type, ". ", advice);
}

absl::StatusOr<Port> LossFromFile(Arena& arena, const Ports& given, const LossModel& source,
                                  ImportedModel& model, Model& result) {
  ImportOptions import_options = source.import_options;
  import_options.bound_inputs = ValuesOf(given);
  const auto refuse = [&](const absl::Status& cause) {
    return absl::Status(cause.code(),
                        Text("the loss model ", source.file->label(), ": ", cause.message()));
  };
  const absl::StatusOr<ImportedModel> loss = ImportModel(arena, source.file, import_options);
  if (!loss.ok()) return refuse(loss.status());
  if (loss->outputs.empty() || !HoldsOneFloat(loss->outputs[0].type)) {
    return refuse(Refusal("its first output must be a scalar of a float type, but is ",
                          loss->outputs.empty() ? "missing" : Describe(loss->outputs[0].value),
                          ". Reduce it to one."));
  }
  for (Port input : loss->inputs) {
    input.role = Role::kLossInput;
    result.inputs.push_back(input);
  }
  for (const Initializer& weight : loss->initializers) model.constants.push_back(weight.value);
  model.constants.insert(model.constants.end(), loss->constants.begin(), loss->constants.end());
  model.values.insert(loss->values.begin(), loss->values.end());
  model.dim_names.insert(loss->dim_names.begin(), loss->dim_names.end());
  return loss->outputs[0];
}

// What a custom loss sees of the model. It adds its inputs and outputs to `result`.
class ForwardModel : public Forward {
 public:
  ForwardModel(Arena& arena, ImportedModel& model, const Ports& given, Model& result,
               std::optional<int64_t> seed)
      : arena_(arena),
        model_(model),
        result_(result),
        seed_(seed),
        outputs_(ValuesOf(given)),
        read_(given) {}

  Builder builder() const override { return Builder(&arena_); }
  const Values& outputs() const override { return outputs_; }

  Value tensor(const std::string& name) override {
    const absl::StatusOr<Port> port = FindTensor(model_, name, "the loss");
    arena_.faults().Add(port.status());
    return port.ok() ? read_.emplace_back(*port).value : arena_.Poison();
  }

  Value Input(const std::string& name, const Type& type) override {
    if (!IsTyped(type)) return arena_.Fail(Text("the input ", Quote(name), " has no element type"));
    return result_.inputs
        .emplace_back(MakePort(name, arena_.NewInput(type, name), Role::kLossInput))
        .value;
  }

  void Output(const std::string& name, Value value) override {
    if (!value) value = arena_.Fail(Text("the output ", Quote(name), " has no value"));
    result_.outputs.push_back(MakePort(name, value, Role::kOutput));
  }

  Value Parameter(const std::string& name, const Ints& dims, const Start& start) override {
    const Start seeded = {start.mean, start.bound, start.deviation,
                          start.seed ? start.seed : seed_};
    return model_.AddParameter(arena_, name, RandomTensor(DType::kFloat32, dims, seeded, name));
  }

  // A tensor of the model keeps the name by which it was last asked for.
  Port LossPort(Value loss) const {
    for (const Port& port : std::views::reverse(read_)) {
      if (Identical(port.value, loss)) return port;
    }
    return MakePort("loss", loss, Role::kLoss);
  }

 private:
  Arena& arena_;
  ImportedModel& model_;
  Model& result_;
  std::optional<int64_t> seed_;
  Values outputs_;
  Ports read_;
};

absl::StatusOr<Port> CustomLoss(Arena& arena, const Ports& given, ImportedModel& model,
                                const Options& options, Model& result) {
  const Arena::Origin origin(arena, "loss", [] { return std::string("the loss"); });
  ForwardModel forward(arena, model, given, result, options.seed);
  const Value loss = options.custom_loss(forward);
  RETURN_IF_ERROR(arena.faults().status());
  if (loss && HoldsOneFloat(loss.type())) return forward.LossPort(loss);
  return Refusal("the loss must be one number of a float type, but is ",
                 loss ? Describe(loss) : "missing", ". Reduce it with a sum or a mean.");
}

absl::StatusOr<Port> BuiltInLoss(Arena& arena, const LossContext& context) {
  const Ports& given = context.given;
  const Value prediction = given[0].value;
  if (given.size() > 2)
    return BadOption(
        "a built-in `--loss` takes at most two `--loss-input`: the prediction and the target.");
  if (!IsTensor(prediction.type()) || !IsFloat(prediction.dtype())) {
    return Refusal("the loss needs a float tensor, but gets ", Describe(prediction), ". ",
                   AdviseOnScoresBefore(prediction));
  }
  const Arena::Origin origin(arena, "loss", [] { return std::string("the loss"); });
  const std::vector<LossKind> kinds = AllLossKinds();
  const auto kind = std::ranges::find(kinds, context.options.loss, &LossKind::type);
  if (kind == kinds.end()) return BadOption("the loss is none of LossType's values.");
  ASSIGN_OR_RETURN(const Value loss, kind->build(context));
  RETURN_IF_ERROR(arena.faults().status());
  return MakePort("loss", loss, Role::kLoss);
}

}  // namespace

Value Forward::output(size_t index) const {
  if (index < outputs().size()) return outputs()[index];
  return builder().Fail(
      Text("it reads output ", index, ", but gets only ", Count(outputs().size(), "tensor")));
}

Value Forward::Parameter(const std::string& /*name*/, const Ints& /*dims*/,
                         const Start& /*start*/) {
  return builder().Fail("this model takes no new parameters");
}

Value Forward::InputLike(const std::string& name, Value like) {
  return AnyPoisoned({like}) ? like : Input(name, like.type());
}

Value Forward::LabelsFor(const std::string& name, Value scores, int64_t class_axis) {
  const int64_t axis = scores.axis(class_axis);
  Shape shape = scores.shape();
  if (axis < std::ssize(shape)) shape.erase(shape.begin() + axis);
  return Input(name, TensorType(DType::kInt64, shape));
}

absl::StatusOr<Objective> AttachLoss(Arena& arena, ImportedModel& model,
                                     const LossModel& loss_model,
                                     const UnpinnedShape& unpinned_shape, const Options& options,
                                     std::vector<std::string>& warnings) {
  Objective objective{.model = {.inputs = model.inputs}};
  Model& result = objective.model;
  ASSIGN_OR_RETURN(const Ports given, LossInputs(model, options));
  const bool is_own =
      options.loss == LossType::kNone && loss_model.file == nullptr && !options.custom_loss;
  ASSIGN_OR_RETURN(Port loss,
                   is_own                ? ModelsOwnLoss(given, model, options)
                   : options.custom_loss ? CustomLoss(arena, given, model, options, result)
                   : loss_model.file != nullptr
                       ? LossFromFile(arena, given, loss_model, model, result)
                       : BuiltInLoss(arena, {options, given, unpinned_shape, model, result.inputs,
                                             result.outputs, objective.settings, warnings}));
  loss.role = Role::kLoss;
  if (options.loss == LossType::kNone) WarnOfDoubleActivation(loss.value, warnings);
  objective.settings["output"] = loss.name;
  objective.settings["type"] = options.custom_loss          ? "custom"
                               : loss_model.file != nullptr ? "file"
                                                            : SpellingOf(options.loss);
  result.outputs.insert(result.outputs.begin(), loss);

  ASSIGN_OR_RETURN(Ports others,
                   FindTensors(model, options.additional_outputs, "`--additional-output`"));
  if (is_own) others.insert(others.begin(), model.outputs.begin(), model.outputs.end());
  const auto add_once = [&result](const Port& port, Ports& to) {
    const auto is_twin = [&](const Port& other) {
      return other.name == port.name && Identical(other.value, port.value);
    };
    if (std::ranges::none_of(result.outputs, is_twin) && std::ranges::none_of(to, is_twin))
      to.push_back(port);
  };
  for (const Port& port : others) add_once(port, result.outputs);
  for (const Port& port : model.outputs) add_once(port, result.kept);
  return objective;
}

}  // namespace onnxgrad
