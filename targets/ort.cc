// Target `ort`: what ONNX Runtime's on-device training API expects. It finds parameters, buffers
// and its flag by their names, but feeds the eval model by position.

#include "absl/container/flat_hash_map.h"
#include "base/dtype.h"
#include "blocks/nodes.h"
#include "checkpoint/checkpoint.h"
#include "optim/update.h"
#include "targets/layout.h"

namespace onnxgrad {
namespace {

absl::Status CheckRuntimeLimits(const TrainingGraphs& graphs) {
  Faults faults;
  std::vector<std::string> wrong_types;
  for (const Value weight : graphs.parameters.trainable) {
    if (weight.dtype() != DType::kFloat32) wrong_types.push_back(Describe(weight));
  }
  if (!wrong_types.empty()) {
    faults.Add(Refusal(
        "ONNX Runtime's training API trains only float32 parameters, but ", wrong_types[0],
        wrong_types.size() > 1 ? Text(" and ", wrong_types.size() - 1, " more are not") : " is not",
        ". Export the model in float32, or use `--target standard`."));
  }
  for (const Value statistic : graphs.parameters.statistics) {
    if (OrtCheckpointHolds(statistic.dtype())) continue;
    faults.Add(Refusal("ONNX Runtime's checkpoint cannot hold the running statistic ",
                       Describe(statistic),
                       ". Export the model in float32, or use `--target standard`."));
  }
  for (const Ports* ports : {&graphs.training.inputs, &graphs.training.outputs}) {
    for (const Port& port : *ports) {
      if (port.name.ends_with("_grad") || port.name.ends_with(kOrtBufferSuffix) ||
          port.name.ends_with(kOrtAccumulatedSuffix)) {
        faults.Add(Refusal("ONNX Runtime's training API takes the input or output ",
                           Quote(port.name),
                           " for a gradient, because of how its name ends. Rename it, or use "
                           "`--target standard`."));
      }
    }
  }
  return faults.status();
}

// The runtime hands over the gradients as a sequence, of a length that the model does not know.
Value NormOfSequence(Value gradients) {
  const auto add = [gradients](Value index, const Values& sum) {
    const Value gradient = Op("SequenceAt", {gradients, index});
    return Values{
        WithShape(sum[0] + Op("ReduceSumSquare", {gradient}, {{"keepdims", 0}}), Shape())};
  };
  const Value zero = gradients.builder().Scalar(0, DType::kFloat32);
  return Sqrt(Repeat(Op("SequenceLength", {gradients}), {zero}, add)[0]);
}

Model OptimizerModel(Arena& arena, const Optimizer& optimizer) {
  Model model{.name = "optimizer"};
  for (const PortInfo& input : OrtOptimizerInputs(optimizer.ort_moments)) {
    model.inputs.push_back(MakePort(input.name, arena.NewInput(input.type), input.role));
  }
  Values inputs = ValuesOf(model.inputs);
  const Value norm = optimizer.skips_nonfinite ? NormOfSequence(inputs[kOrtGradients]) : Value();
  if (optimizer.clip_grad_norm)
    inputs[kOrtGradients] = ClipGradNorm(inputs[kOrtGradients], *optimizer.clip_grad_norm);
  const Value updated = optimizer.ort_node(inputs, norm ? IsFinite(norm) : Value());
  model.outputs.push_back(MakePort("updated", updated, Role::kUpdatedFlag));
  if (norm) model.outputs.push_back(MakePort(kGradientNorm, norm, Role::kGradientNorm));
  return model;
}

}  // namespace

absl::StatusOr<ArtifactModels> LayOutForOrt(Arena& arena, const TrainingGraphs& graphs,
                                            const std::optional<Optimizer>& optimizer) {
  RETURN_IF_ERROR(CheckRuntimeLimits(graphs));
  const Parameters& parameters = graphs.parameters;
  if (optimizer && optimizer->skips_nonfinite && !parameters.statistics.empty()) {
    return Refusal("`--skip-nonfinite` cannot protect ", Describe(parameters.statistics[0]),
                   ", which ONNX Runtime's training API overwrites before any gradient is known. "
                   "Use `--target standard`.");
  }
  ArtifactModels models{graphs.training, graphs.evaluation};
  absl::flat_hash_map<const ValueDef*, Role> roles;
  for (const Value weight : parameters.trainable) roles[weight.def()] = Role::kParameter;
  for (const Value statistic : parameters.statistics) roles[statistic.def()] = Role::kStatistic;
  for (Model* model : models.all()) {
    for (const Value stored : parameters.stored) {
      const std::string& name = stored.def()->name;
      model->inputs.push_back(MakePort(
          name, stored, roles.try_emplace(stored.def(), Role::kFrozen).first->second, name));
    }
  }

  Model& training = models.training;
  for (Port& port : training.outputs) {
    // The runtime updates statistics in place only if the node's outputs are not the graph's.
    const Node* producer = Producer(port.value);
    if (producer != nullptr && producer->op_type.starts_with("BatchNorm") &&
        OutputIndex(port.value) > 0) {
      port.value = Max(port.value, port.value);
    }
  }
  const Type flag = TensorType(DType::kBool, Shape{1});
  const Value reset = arena.NewInput(flag);
  const Values differentiated = parameters.differentiated();
  for (size_t i = 0; i < differentiated.size(); ++i) {
    const std::string& name = differentiated[i].def()->name;
    const Value buffer = arena.NewInput(differentiated[i].type());
    const Value done =
        Builder(&arena).CustomOp(kMicrosoftDomain, "InPlaceAccumulatorV2",
                                 {buffer, graphs.gradients[i], reset}, {}, {flag})[0];
    training.inputs.push_back(MakePort(
        name + kOrtBufferSuffix, buffer,
        i < parameters.trainable.size() ? Role::kGradientBuffer : Role::kInputGradient, name));
    training.outputs.push_back(
        MakePort(name + kOrtAccumulatedSuffix, done, Role::kAccumulatedFlag, name));
  }
  training.inputs.push_back(MakePort(kOrtResetFlag, reset, Role::kResetFlag));
  if (optimizer) models.optimizer = OptimizerModel(arena, *optimizer);
  return models;
}

}  // namespace onnxgrad
