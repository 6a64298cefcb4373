// Target `standard`: pure functions, whose state goes in as inputs and comes out as outputs.

#include <algorithm>

#include "artifacts/targets.h"
#include "ir/dtype.h"
#include "optim/update.h"

namespace onnxgrad {
namespace {

// A port for something that has the type and shape of `like`.
Port PortLike(Value like, const std::string& suffix, Value value, const char* role) {
  return {like.def()->name + suffix, value, like.type(), role, like.def()->name};
}

// Without `gradients`, they and the parameters become inputs of the model.
void AddUpdate(Arena& arena, const Values& trainable, Values gradients,
               const OptimizerSettings& settings, Model& model) {
  const auto add_input = [&](const std::string& name, const Type& type, const std::string& role,
                             const std::string& subject) {
    return model.inputs.emplace_back(MakePort(name, arena.NewInput(type), role, subject)).value;
  };
  const Value rate =
      add_input("learning_rate", TensorType(DType::kFloat32, Shape()), "learning_rate", "");
  const Value step = add_input("step", TensorType(DType::kInt64, Shape()), "step", "");
  const std::vector<std::string> state_names = StateNames(settings);
  const bool stands_alone = gradients.empty();
  std::vector<ParameterState> current;
  for (const Value weight : trainable) {
    const std::string& name = weight.def()->name;
    current.push_back(
        {stands_alone ? add_input(name, weight.type(), "parameter", name) : weight, {}});
    if (stands_alone)
      gradients.push_back(add_input(name + "_grad", weight.type(), "gradient", name));
    for (const std::string& state : state_names) {
      current.back().state.push_back(
          add_input(Text(name, "_", state), StateType(weight), "optimizer_state", name));
    }
  }

  const Arena::Origin origin(arena, "optimizer", [] { return std::string("the optimizer"); });
  const std::vector<ParameterState> next = Update(settings, rate, step, current, gradients);
  for (size_t i = 0; i < trainable.size(); ++i) {
    const std::string& name = trainable[i].def()->name;
    model.outputs.push_back(MakePort(name + "_next", next[i].parameter, "next_parameter", name));
    for (size_t k = 0; k < state_names.size(); ++k) {
      model.outputs.push_back(MakePort(Text(name, "_", state_names[k], "_next"), next[i].state[k],
                                       "next_optimizer_state", name));
    }
  }
}

}  // namespace

Model StandardOptimizerModel(Arena& arena, const Values& trainable,
                             const OptimizerSettings& settings) {
  Model model{.name = "optimizer"};
  AddUpdate(arena, trainable, {}, settings, model);
  return model;
}

Model StepModel(Arena& arena, const Model& training, const Values& trainable,
                const OptimizerSettings& settings) {
  Model model{.name = "step", .inputs = training.inputs};
  Values gradients;
  Ports statistics;
  for (const Port& port : training.outputs) {
    if (port.role == "gradient") {
      gradients.push_back(port.value);
    } else {
      (port.role == "next_statistic" ? statistics : model.outputs).push_back(port);
    }
  }
  const auto first_update = std::ssize(model.outputs);
  AddUpdate(arena, trainable, gradients, settings, model);
  const auto is_parameter = [](const Port& port) { return port.role == "next_parameter"; };
  const auto states = std::stable_partition(model.outputs.begin() + first_update,
                                            model.outputs.end(), is_parameter);
  model.outputs.insert(states, statistics.begin(), statistics.end());
  return model;
}

ArtifactModels LayOutForStandard(Arena& arena, const TrainingGraphs& graphs,
                                 const OptimizerSettings& optimizer) {
  const Parameters& parameters = graphs.parameters;
  ArtifactModels models{graphs.training, graphs.evaluation};
  for (Model* model : models.all()) {
    for (const Value weight : parameters.trainable)
      model->inputs.push_back(PortLike(weight, "", weight, "parameter"));
    for (const Value statistic : parameters.statistics)
      model->inputs.push_back(PortLike(statistic, "", statistic, "statistic"));
  }
  Ports& outputs = models.training.outputs;
  const Values differentiated = parameters.differentiated();
  for (size_t i = 0; i < differentiated.size(); ++i) {
    const bool is_input = i >= parameters.trainable.size();
    outputs.push_back(PortLike(differentiated[i], "_grad", graphs.gradients[i],
                               is_input ? "input_gradient" : "gradient"));
  }
  for (size_t i = 0; i < parameters.statistics.size(); ++i) {
    outputs.push_back(PortLike(parameters.statistics[i], "_next", graphs.updated_statistics[i],
                               "next_statistic"));
  }
  if (optimizer.type != OptimizerType::kNone)
    models.optimizer = StandardOptimizerModel(arena, parameters.trainable, optimizer);
  return models;
}

}  // namespace onnxgrad
