// Target `standard`: pure functions, whose state goes in as inputs and comes out as outputs.

#include <algorithm>

#include "base/dtype.h"
#include "blocks/normalize.h"
#include "onnxgrad/runtime.h"
#include "optim/loss_scale.h"
#include "optim/update.h"
#include "targets/layout.h"

namespace onnxgrad {
namespace {

// A port for something that has the shape of `like`.
Port PortLike(Value like, const std::string& suffix, Value value, Role role) {
  return {like.def()->name + suffix, value, TensorType(value.dtype(), like.type().shape), role,
          like.def()->name};
}

// A checkpoint keeps each state with a parameter, so the one loss scale goes with the first.
Port LossScalePort(const Values& trainable, Value state) {
  const std::string& owner = trainable[0].def()->name;
  return {Text(owner, "_", kLossScaleState),
          state,
          state.type(),
          Role::kOptimizerState,
          owner,
          kLossScaleState};
}

void AddLossScaleUpdate(Arena& arena, const Values& trainable, Value norm, Model& model) {
  // A step model has the input already.
  if (std::ranges::count(model.inputs, kLossScaleState, &Port::state) == 0) {
    const Value state = arena.NewInput(TensorType(DType::kFloat32, Shape()));
    model.inputs.push_back(LossScalePort(trainable, state));
  }
  Port next = *std::ranges::find(model.inputs, kLossScaleState, &Port::state);
  next.name += "_next";
  next.role = Role::kNextOptimizerState;
  next.value = NextLossScaleState(next.value, Cast(norm, DType::kFloat32));
  model.outputs.push_back(next);
}

// If the model `stands_alone`, it gets inputs for the parameters and gradients.
void AddUpdate(Arena& arena, const Values& trainable, Values gradients, const Optimizer& optimizer,
               bool stands_alone, Model& model) {
  const Value rate = arena.NewInput(TensorType(DType::kFloat32, Shape()));
  const Value step = arena.NewInput(TensorType(DType::kInt64, Shape()));
  model.inputs.push_back(MakePort("learning_rate", rate, Role::kLearningRate));
  model.inputs.push_back(MakePort("step", step, Role::kStep));
  Values parameters = trainable;
  for (size_t i = 0; stands_alone && i < trainable.size(); ++i) {
    parameters[i] = arena.NewInput(trainable[i].type(), trainable[i].def()->name);
    gradients[i] = arena.NewInput(TensorType(gradients[i].dtype(), trainable[i].type().shape));
  }

  const auto norm_input = std::ranges::find(model.inputs, Role::kGradientNorm, &Port::role);
  const auto [updated, norm] =
      Update(optimizer, rate, step, parameters, gradients,
             norm_input != model.inputs.end() ? norm_input->value : Value());
  for (size_t i = 0; i < trainable.size(); ++i) {
    const std::string& name = trainable[i].def()->name;
    if (stands_alone) {
      model.inputs.push_back(MakePort(name, parameters[i], Role::kParameter, name));
      model.inputs.push_back(MakePort(name + "_grad", gradients[i], Role::kGradient, name));
    }
    model.outputs.push_back(
        MakePort(name + "_next", updated[i].parameter, Role::kNextParameter, name));
    for (const auto& [state, next] : updated[i].state) {
      const std::string port = Text(name, "_", state);
      const Value input = updated[i].state_inputs.at(state);
      model.inputs.push_back({port, input, input.type(), Role::kOptimizerState, name, state});
      model.outputs.push_back(
          {port + "_next", next, input.type(), Role::kNextOptimizerState, name, state});
    }
  }
  if (optimizer.adapts_loss_scale) AddLossScaleUpdate(arena, trainable, norm, model);
  if (optimizer.skips_nonfinite)
    model.outputs.push_back(
        MakePort(kGradientNorm, Cast(norm, DType::kFloat32), Role::kGradientNorm));
}

}  // namespace

SaveOptions WithRoles(SaveOptions options, const Model& model) {
  options.metadata[kRolesKey] = FormatRoles({InfoOf(model.inputs), InfoOf(model.outputs)});
  options.metadata.erase(kNoiseKey);
  for (const Value weight : Initializers(model)) {
    if (weight.def()->name == kNoiseInput) options.metadata[kNoiseKey] = kNoiseInput;
  }
  if (std::ranges::count(model.outputs, Role::kGradient, &Port::role) == 0 &&
      std::ranges::count(model.outputs, Role::kAccumulatedFlag, &Port::role) == 0)
    options.metadata.erase(kWeigherKey);
  return options;
}

Model StandardOptimizerModel(Arena& arena, const Values& trainable, const Values& gradients,
                             const Optimizer& optimizer) {
  Model model{.name = "optimizer"};
  AddUpdate(arena, trainable, gradients, optimizer, /*stands_alone=*/true, model);
  return model;
}

Model SliceUpdateModel(Arena& arena, const Optimizer& optimizer) {
  Model model{.name = "slice_update"};
  const Value norm = arena.NewInput(TensorType(DType::kFloat32, Shape()));
  model.inputs.push_back(MakePort(kGradientNorm, norm, Role::kGradientNorm));
  const Value slice =
      arena.NewInput(TensorType(DType::kFloat32, Shape{Dim::Symbol("size")}), kSliceParameter);
  AddUpdate(arena, {slice}, {slice}, optimizer, /*stands_alone=*/true, model);
  return model;
}

Values WithStatisticsOfFiniteSteps(const Model& model) {
  Values roots = model.roots();
  if (std::ranges::count(model.outputs, Role::kNextStatistic, &Port::role) == 0) return roots;
  Values gradients;
  for (const Port& port : model.outputs) {
    if (port.role == Role::kGradient || port.role == Role::kGradientNorm)
      gradients.push_back(port.value);
  }
  const Value is_finite = IsFinite(JointNorm(gradients));
  for (size_t i = 0; i < model.outputs.size(); ++i) {
    if (model.outputs[i].role != Role::kNextStatistic) continue;
    const Value old = std::ranges::find(model.inputs, model.outputs[i].of, &Port::name)->value;
    roots[i] = Cast(Where(is_finite, Widen(roots[i]), Widen(old)), old.dtype());
  }
  return roots;
}

Model PredictionModel(const Model& evaluation, const std::vector<std::string>& outputs) {
  Model model{.name = "prediction"};
  for (const std::string& name : outputs) {
    for (const Ports* ports : {&evaluation.kept, &evaluation.outputs}) {
      const auto found = std::ranges::find(*ports, name, &Port::name);
      if (found == ports->end() || !IsTyped(found->type) ||
          std::ranges::count(model.outputs, name, &Port::name) > 0)
        continue;
      model.outputs.push_back({name, found->value, found->type, Role::kOutput});
    }
  }
  const ValueSet needed = NeededValues(model.roots());
  std::ranges::copy_if(evaluation.inputs, std::back_inserter(model.inputs), [&](const Port& port) {
    return port.role == Role::kInput || port.role == Role::kFeature ||
           needed.contains(port.value.def());
  });
  return model;
}

Model StepModel(Arena& arena, const Model& training, const Values& trainable,
                const Optimizer& optimizer) {
  Model model{.name = "step", .inputs = training.inputs};
  Values gradients;
  Ports statistics;
  for (const Port& port : training.outputs) {
    if (port.role == Role::kGradient) {
      gradients.push_back(port.value);
    } else {
      (port.role == Role::kNextStatistic ? statistics : model.outputs).push_back(port);
    }
  }
  const auto first_update = std::ssize(model.outputs);
  AddUpdate(arena, trainable, gradients, optimizer, /*stands_alone=*/false, model);
  const auto is_parameter = [](const Port& port) { return port.role == Role::kNextParameter; };
  const auto states = std::stable_partition(model.outputs.begin() + first_update,
                                            model.outputs.end(), is_parameter);
  model.outputs.insert(states, statistics.begin(), statistics.end());
  return model;
}

ArtifactModels LayOutForStandard(Arena& arena, const TrainingGraphs& graphs,
                                 const std::optional<Optimizer>& optimizer) {
  const Parameters& parameters = graphs.parameters;
  ArtifactModels models{graphs.training, graphs.evaluation};
  for (Model* model : models.all()) {
    for (const Value weight : parameters.trainable)
      model->inputs.push_back(PortLike(weight, "", weight, Role::kParameter));
    for (const Value statistic : parameters.statistics)
      model->inputs.push_back(PortLike(statistic, "", statistic, Role::kStatistic));
  }
  if (graphs.loss_scale_state)
    models.training.inputs.push_back(LossScalePort(parameters.trainable, graphs.loss_scale_state));
  Ports& outputs = models.training.outputs;
  const Values differentiated = parameters.differentiated();
  for (size_t i = 0; i < differentiated.size(); ++i) {
    const bool is_input = i >= parameters.trainable.size();
    outputs.push_back(PortLike(differentiated[i], "_grad", graphs.gradients[i],
                               is_input ? Role::kInputGradient : Role::kGradient));
  }
  for (size_t i = 0; i < parameters.statistics.size(); ++i) {
    outputs.push_back(PortLike(parameters.statistics[i], "_next", graphs.updated_statistics[i],
                               Role::kNextStatistic));
  }
  if (optimizer)
    models.optimizer =
        StandardOptimizerModel(arena, parameters.trainable, graphs.gradients, *optimizer);
  return models;
}

}  // namespace onnxgrad
