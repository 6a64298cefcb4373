#include "passes/stop_gradient.h"

#include "absl/container/flat_hash_set.h"
#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

Values Named(const std::string& name, const ImportedModel& model,
             const std::vector<const Node*>& nodes) {
  if (const auto found = model.values.find(name); found != model.values.end())
    return {found->second};
  Values tensors;
  Values node_outputs;
  for (const Node* node : nodes) {
    for (const Value output : node->outputs) {
      if (output.def()->name == name) tensors.push_back(output);
      if (node->name == name) node_outputs.push_back(output);
    }
  }
  // The initializers of subgraphs are not among the main graph's names.
  for (const Initializer& weight : model.initializers) {
    if (weight.value.def()->name == name) tensors.push_back(weight.value);
  }
  return tensors.empty() ? node_outputs : tensors;
}

}  // namespace

Value Stopped(Value x) {
  return x.builder().CustomOp(kInternalDomain, "StopGradient", {x}, {}, {x.type()})[0];
}

bool IsStopGradient(const Node& node) {
  return node.domain == kInternalDomain && node.op_type == "StopGradient";
}

std::vector<std::string> NamesToStop(const std::string& name, const ImportedModel& model) {
  std::vector<std::string> names;
  for (const Value value : Named(name, model, AllNodes(ValuesOf(model.outputs)))) {
    if (value && !value.def()->name.empty()) names.push_back(value.def()->name);
  }
  return names;
}

absl::StatusOr<Values> StopGradients(Arena& arena, const Values& roots, const ImportedModel& model,
                                     const std::vector<std::string>& names) {
  if (names.empty()) return roots;
  ValueSet stopped;
  Rewriter rewriter(arena, [&](const Node& node, const Node& original) {
    Values outputs = node.outputs;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (stopped.contains(original.outputs[i].def())) outputs[i] = Stopped(outputs[i]);
    }
    return std::optional(outputs);
  });
  Faults faults;
  const std::vector<const Node*> nodes = AllNodes(roots);
  for (const std::string& name : names) {
    const Values values = name.empty() ? Values() : Named(name, model, nodes);
    if (values.empty()) {
      faults.Add(UnknownName("`--stop-gradient`: the model has no tensor ", Quote(name), ".",
                             DidYouMean(name, model.names())));
    }
    for (const Value value : values) {
      stopped.insert(value.def());
      if (Producer(value) == nullptr) rewriter.Substitute(value, Stopped(value));
    }
  }
  RETURN_IF_ERROR(faults.status());
  return rewriter.Run(roots);
}

}  // namespace onnxgrad
