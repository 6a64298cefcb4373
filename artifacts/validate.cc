#include "artifacts/validate.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_replace.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "ir/schema.h"

namespace onnxgrad {
namespace {

absl::Status Inconsistent(const auto&... parts) {
  return absl::InternalError(
      Text("the artifacts would not agree: ", parts..., ". Please report this."));
}

std::string Meaning(const Port& port) {
  if (port.role == Role::kInput || port.role == Role::kOutput)
    return Text("the model's ", port.role);
  const std::string role = absl::StrReplaceAll(ToString(port.role), {{"_", " "}});
  return Text("the ", role,
              port.of.empty() || port.of == port.name ? "" : Text(" for ", Quote(port.of)));
}

void CheckNames(const Model& model, Faults& faults) {
  absl::flat_hash_map<std::string, const Port*> named;
  for (const Ports* ports : {&model.inputs, &model.outputs, &model.kept}) {
    for (const Port& port : *ports) {
      if (port.name.empty() || !IsUtf8(port.name)) {
        faults.Add(Refusal("the name ", Quote(port.name), " of ", Meaning(port),
                           " is empty or not UTF-8. Rename it."));
      }
      const auto [first, is_new] = named.emplace(port.name, &port);
      // An input may be handed out again as an output.
      if (is_new || (ports != &model.inputs && Identical(first->second->value, port.value)))
        continue;
      faults.Add(Refusal(
          "the name ", Quote(port.name), " would stand for both ", Meaning(*first->second), " and ",
          Meaning(port), ". Rename yours in the model",
          port.role == Role::kLossInput ? ", or make the loss read it as a second `--loss-input`."
                                        : "."));
    }
  }
}

void CheckClosed(const Model& model, Faults& faults) {
  ValueSet inputs;
  for (const Port& port : model.inputs) inputs.insert(port.value.def());
  for (const Node* node : TopologicalOrder(model.roots(), nullptr)) {
    if (node->domain == kInternalDomain)
      faults.Add(Inconsistent(Describe(*node), " was not lowered"));
    for (const Value value : Dependencies(*node)) {
      const bool is_defined = Producer(value) != nullptr || value.def()->tensor != nullptr ||
                              inputs.contains(value.def());
      if (!is_defined || value.def()->scope != nullptr)
        faults.Add(Inconsistent(Describe(*node), " reads the undefined ", Describe(value)));
    }
  }
}

void CheckOutputTypes(const Model& model, Faults& faults) {
  for (const Port& port : model.outputs) {
    const Type& found = port.value.type();
    if (!IsTyped(port.type)) {
      faults.Add(Refusal("the type of the output ", Quote(port.name),
                         " is unknown. Add a value_info for it."));
    } else if ((IsTyped(found) && found.dtype != port.type.dtype) ||
               ShapesDiffer(found.shape, port.type.shape)) {
      faults.Add(Inconsistent("the output ", Quote(port.name), " is ", found, ", not ", port.type));
    }
  }
}

// Whatever belongs to a stored tensor has its shape, but for an optimizer's state, and the eval
// model takes the same inputs.
void CheckAgreement(ArtifactModels& models, const Parameters& parameters, Faults& faults) {
  absl::flat_hash_map<std::string, Value> stored;
  for (const Value value : parameters.stored) stored.emplace(value.def()->name, value);
  for (const Model* model : models.all()) {
    for (const Ports* ports : {&model->inputs, &model->outputs}) {
      for (const Port& port : *ports) {
        if (port.of.empty() || port.role == Role::kAccumulatedFlag ||
            port.role == Role::kInputGradient)
          continue;
        const auto found = stored.find(port.of);
        if (found == stored.end() ||
            (port.state.empty() && !SameShape(port.type.shape, found->second.type().shape))) {
          faults.Add(Inconsistent(Quote(port.name), " of the ", model->name,
                                  " model does not fit the checkpoint"));
        }
      }
    }
  }
  const Ports& evaluated = models.evaluation.inputs;
  if (std::ranges::mismatch(evaluated, models.training.inputs, {}, &Port::name, &Port::name).in1 !=
      evaluated.end()) {
    faults.Add(Inconsistent("the eval model has other inputs than the training model"));
  }
}

// Target `standard` promises ai.onnx operators only.
void WarnOfUnknownOperators(const Model& model, std::vector<std::string>& warnings) {
  std::map<std::string, std::vector<std::string>> unknown;
  for (const Node* node : AllNodes(model.roots())) {
    if (!node->domain.empty() || node->outputs[0].arena()->schemas().Find(*node) == nullptr) {
      unknown[OperatorName(*node)].push_back(node->name);
    }
  }
  for (const auto& [name, nodes] : unknown) {
    const std::string warning =
        Text(name, ", at node ", QuoteAll(nodes, 3),
             ", is no ai.onnx operator and could not be "
             "expanded. It stays, so the artifacts need a runtime that has it.");
    const auto is_same = [&name = name](const std::string& earlier) {
      return earlier.starts_with(name + ", at node ");
    };
    if (std::ranges::none_of(warnings, is_same)) warnings.push_back(warning);
  }
}

}  // namespace

absl::Status CheckLowered(ArtifactModels& models) {
  Faults faults;
  for (const Model* model : models.all()) CheckClosed(*model, faults);
  return faults.status();
}

absl::Status Validate(Generation& g) {
  Faults faults;
  for (const Model* model : g.models.all()) CheckNames(*model, faults);
  RETURN_IF_ERROR(faults.status());
  faults.Add(CheckLowered(g.models));
  for (const Model* model : g.models.all()) {
    CheckOutputTypes(*model, faults);
    if (g.options.target == Target::kStandard) WarnOfUnknownOperators(*model, g.report.warnings);
  }
  CheckAgreement(g.models, g.graphs.parameters, faults);
  return faults.status();
}

}  // namespace onnxgrad
