#include "artifacts/new_head.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/random_tensor.h"
#include "loss/output_summary.h"
#include "loss/probabilities.h"
#include "parameters/weight_products.h"

namespace onnxgrad {
namespace {

struct Footing {
  Value features;
  Value replaced;  // The weight of the layer whose place the head takes, if any.
  std::optional<Quantization> quantization;  // If the features are integers.
};

// Empty for a tensor within a function or a fused operator.
std::string NameIn(const ImportedModel& model, Value value) {
  std::string name;
  for (const std::string& candidate : model.names()) {
    if (Identical(model.values.at(candidate), value)) name = candidate;
  }
  return name;
}

// The input of the linear layer in which the model ends, or else its output.
Footing FindFooting(const ImportedModel& model) {
  const Ports& outputs = model.outputs;
  const auto floats = std::ranges::find_if(
      outputs, [](const Port& port) { return IsTensor(port.type) && IsFloat(port.type.dtype); });
  const Value output =
      floats != outputs.end() ? floats->value : LastFloatsBefore(outputs.back().value);
  if (!output) return {};
  const std::optional<Probabilities> found = FindProbabilities(output);
  const std::optional<WeightProduct> layer =
      HeadOf(found && found->source ? found->source : output);
  if (!layer || layer->is_fused || layer->weight_is_left || layer->x_is_transposed ||
      layer->x.def()->scope != nullptr || !layer->x.has_rank())
    return {output};
  // A Gemm takes the tokens of all examples as rows.
  Value x = layer->x;
  if (const Node* rows = Producer(x);
      rows != nullptr && (rows->Is("Reshape") || rows->Is("Flatten"))) {
    const Value whole = rows->inputs[0];
    if (output.has_rank() && whole.has_rank() && whole.rank() == output.rank() &&
        Same(whole.dim(-1), x.dim(-1)))
      x = whole;
  }
  Value x_scale = layer->x_scale;
  Value x_zero_point = layer->x_zero_point;
  // QGemm dequantizes its input itself, so the tuned model's head must stand on the integers.
  if (const Node* dequantize = ProducerIf(x, "DequantizeLinear");
      dequantize != nullptr && NameIn(model, x).empty()) {
    x = View(*dequantize).x(0);
    x_scale = View(*dequantize).x(1);
    x_zero_point = View(*dequantize).x(2);
  }
  if (!x_scale) return {x, layer->operand.weight};
  const std::optional<double> scale = x_scale.constant_scalar();
  const std::optional<double> zero = x_zero_point ? x_zero_point.constant_scalar() : 0;
  if (!scale || !zero) return {x};  // The caller refuses integers.
  return {x, layer->operand.weight, Quantization{*scale, *zero}};
}

absl::StatusOr<Footing> ChooseFooting(const ImportedModel& model, const std::string& name) {
  if (!name.empty() && !(model.values.contains(name) && model.values.at(name))) {
    return UnknownName("`--head-input`: the model has no tensor ", Quote(name), ".",
                       DidYouMean(name, model.names()));
  }
  const Footing footing = !name.empty()           ? Footing{model.values.at(name)}
                          : model.outputs.empty() ? Footing()
                                                  : FindFooting(model);
  const Value x = footing.features;
  if (x && IsTensor(x.type()) && (IsFloat(x.dtype()) || footing.quantization) && x.has_rank() &&
      x.rank() > 1)
    return footing;
  return Refusal(
      "`--new-head` needs floats with an axis of examples and one of features, but finds ",
      x ? Describe(x) : "none", ". Name a tensor with `--head-input`.");
}

// Forgets the nodes that the head does not need, so that they take no adapters.
absl::Status CutAt(const Values& head_inputs, ImportedModel& model) {
  const ValueSet needed = NeededValues(head_inputs);
  // A model that was exported with a new head has tensors of the same names.
  for (const char* name : {kHeadWeight, kHeadBias}) {
    const auto entry = model.values.extract(name);
    if (!entry) continue;
    if (needed.contains(entry.mapped().def())) {
      return Refusal("`--new-head` would stand on the model's own ", Quote(name),
                     ". Leave out `--head-input`, so that it takes that layer's place.");
    }
    std::erase_if(model.initializers, [&](const Initializer& weight) {
      return Identical(weight.value, entry.mapped());
    });
  }
  absl::erase_if(model.values, [&](const auto& entry) {
    return Producer(entry.second) != nullptr && !needed.contains(entry.second.def());
  });
  return absl::OkStatus();
}

}  // namespace

absl::Status AddNewHead(Generation& g) {
  const Options& options = g.options;
  if (!options.new_head) return absl::OkStatus();
  ImportedModel& model = g.model;
  ASSIGN_OR_RETURN(const Footing footing, ChooseFooting(model, options.head_input));
  const Arena::Origin origin(g.arena, "new_head", [] { return std::string("`--new-head`"); });
  const int64_t example_axis = ExampleAxis(footing.features, model.inputs);
  const Value x = ExamplesFirst(RealFeatures(footing.features, footing.quantization), example_axis);
  const bool replaces_matrix = footing.replaced && footing.replaced.rank() == 2;
  ASSIGN_OR_RETURN(const Pooling pooling,
                   ChoosePooling(x, model, options,
                                 replaces_matrix ? std::optional(x.rank() - 1) : std::nullopt));
  const int64_t inputs = x.dim(pooling.feature_axis).constant().value_or(0);
  if (inputs <= 0) {
    return Refusal("`--new-head` needs the number of features, but axis ", pooling.feature_axis,
                   " of ", Describe(x),
                   " has no fixed size. Pin it with `--dim`, or give `--head-input`.");
  }
  if (!pooling.pool && x.rank() > 3)
    return Refusal("`--new-head` would stand on the pixels of ", Describe(x),
                   ". Give `--pool mean`.");
  if (!pooling.pool && x.rank() == 3 && !footing.replaced &&
      options.loss == LossType::kCrossEntropy) {
    g.report.warnings.push_back(Text("the new head scores each position of ", Describe(x),
                                     ". For one label per example, give `--pool mean`."));
  }
  if (options.head_input.empty() && !footing.replaced &&
      (inputs == 1 || FindProbabilities(footing.features))) {
    return Refusal("the new head would stand on ",
                   inputs == 1 ? "one feature of " : "the probabilities ",
                   Describe(footing.features), ", from which it can learn little. Name an earlier ",
                   "tensor with `--head-input`; `onnxgrad inspect` lists some.");
  }

  const std::string name = NameIn(model, footing.features);
  Values head_inputs = {footing.features};
  if (pooling.padding) head_inputs.push_back(pooling.padding->value);
  RETURN_IF_ERROR(CutAt(head_inputs, model));
  Start start = StartOfLayer(inputs);
  start.seed = options.seed;
  const auto parameter = [&](const char* label, const Ints& dims) {
    return model.AddParameter(g.arena, label,
                              RandomTensor(AccumulatorType(x.dtype()), dims, start, label));
  };
  const Value weight = parameter(kHeadWeight, {*options.new_head, inputs});
  const Value logits = ApplyHead(x, pooling, weight, parameter(kHeadBias, {*options.new_head}));
  RETURN_IF_ERROR(g.arena.faults().status());
  model.values[kHeadOutput] = logits;
  model.outputs = {MakePort(kHeadOutput, logits, Role::kOutput)};

  const std::string pool = pooling.pool ? SpellingOf(*pooling.pool) : "";
  g.manifest.head = {
      {"classes", *options.new_head},         {"input", name}, {"example_axis", example_axis},
      {"feature_axis", pooling.feature_axis}, {"pool", pool},  {"seed", options.seed.value_or(0)}};
  g.manifest.head.merge(pooling.padding ? SettingsOf(*pooling.padding) : Settings{{"mask", ""}});
  if (const std::optional<Quantization>& quantization = footing.quantization) {
    g.manifest.head["input_scale"] = quantization->scale;
    g.manifest.head["input_zero_point"] = static_cast<int64_t>(quantization->zero_point);
  }
  g.report.head_note =
      Text(inputs, " features on axis ", pooling.feature_axis, " of ", Describe(x),
           example_axis == 0 ? "" : ", with the examples moved before the time",
           pool.empty() ? "" : Text(", pooled by ", pool),
           pooling.padding ? Text(" under ", Quote(pooling.padding->name)) : "",
           footing.replaced ? Text(", in place of ", g.record.Label(footing.replaced)) : "");
  return absl::OkStatus();
}

}  // namespace onnxgrad
