#include "artifacts/validate.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_replace.h"
#include "ir/dim.h"
#include "ir/dtype.h"
#include "ir/schema.h"

namespace onnxgrad {
namespace {

absl::Status Inconsistent(const auto&... parts) {
  return absl::InternalError(
      Text("the artifacts would not agree: ", parts..., ". Please report this."));
}

std::string Meaning(const Port& port) {
  if (port.role == "input" || port.role == "output") return Text("the model's ", port.role);
  const std::string role = absl::StrReplaceAll(port.role, {{"_", " "}});
  return Text(
      "the ", role,
      port.subject.empty() || port.subject == port.name ? "" : Text(" for ", Quote(port.subject)));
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
      faults.Add(
          Refusal("the name ", Quote(port.name), " would stand for both ", Meaning(*first->second),
                  " and ", Meaning(port), ". Rename yours in the model",
                  port.role == "loss_input" ? ", or make the loss read it as a second --loss-input."
                                            : "."));
    }
  }
}

// Each output has its declared type, and all that is read is an input or has data.
void CheckClosed(const Model& model, Faults& faults) {
  absl::flat_hash_set<const ValueDef*> inputs;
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

// Whatever belongs to a stored tensor has its shape, and the eval model takes the same inputs.
void CheckAgreement(ArtifactModels& models, const Parameters& parameters, Faults& faults) {
  absl::flat_hash_map<std::string, Value> stored;
  for (const Value value : parameters.stored) stored.emplace(value.def()->name, value);
  for (const Model* model : models.all()) {
    for (const Ports* ports : {&model->inputs, &model->outputs}) {
      for (const Port& port : *ports) {
        if (port.subject.empty() || port.role == "accumulated_flag" ||
            port.role == "input_gradient")
          continue;
        const auto found = stored.find(port.subject);
        if (found == stored.end() || !SameShape(port.type.shape, found->second.type().shape)) {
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

}  // namespace

absl::Status Validate(ArtifactModels& models, const Parameters& parameters) {
  Faults faults;
  for (const Model* model : models.all()) CheckNames(*model, faults);
  RETURN_IF_ERROR(faults.status());
  for (const Model* model : models.all()) CheckClosed(*model, faults);
  CheckAgreement(models, parameters, faults);
  return faults.status();
}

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

}  // namespace onnxgrad
