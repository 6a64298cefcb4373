#include "autograd/function_rules.h"

#include <set>

#include "ir/schema.h"
#include "onnx_io/expand.h"
#include "onnx_io/import.h"

namespace onnxgrad {
namespace {

// The node's inputs, its outputs and their gradients. Optional ones that the node leaves off its
// ends keep their places, so how many there are follows from the function's count.
std::optional<Values> Arguments(const Backward& n, size_t count) {
  const Schema* schema = n.builder().arena()->schemas().Find(n.node());
  size_t outputs = n.outputs().size();
  if (schema != nullptr && count == schema->input_count() + 2 * schema->output_count()) {
    outputs = schema->output_count();
  } else if (n.op_type() == "Dropout" && count == n.inputs().size() + 2) {
    outputs = 1;  // The mask is onnxgrad's addition.
  }
  if (count < n.inputs().size() + 2 * outputs) return std::nullopt;
  const size_t inputs = count - 2 * outputs;
  if (schema != nullptr && inputs > std::max(schema->input_count(), n.inputs().size()))
    return std::nullopt;
  Values arguments;
  for (size_t i = 0; i < inputs; ++i) arguments.push_back(n.x(i));
  for (size_t i = 0; i < outputs; ++i) arguments.push_back(n.y(i));
  for (size_t i = 0; i < outputs; ++i) arguments.push_back(n.dy(i));
  return arguments;
}

Grads Apply(const ModelFile::Ptr& file, const onnx::FunctionProto& function, const Backward& n) {
  Arena& arena = *n.builder().arena();
  const Arena::Origin origin(arena, "",
                             [&] { return Text(Quote(function.name()), " of ", file->label()); });
  const std::optional<Values> arguments = Arguments(n, function.input_size());
  if (!arguments) {
    return {arena.Fail(Text("it takes ", Count(function.input_size(), "input"), ", but must take ",
                            n.inputs().size() + 2 * n.outputs().size(),
                            ": the node's inputs, its outputs, and the outputs' gradients"))};
  }
  const size_t input_places = std::max(
      n.inputs().size(), arguments->size() - std::min(arguments->size(), 2 * n.outputs().size()));
  if (std::cmp_greater(function.output_size(), input_places)) {
    return {arena.Fail(Text("it returns ", Count(function.output_size(), "gradient"), " for ",
                            Count(input_places, "input")))};
  }
  std::vector<bool> wanted;
  for (int i = 0; i < function.output_size(); ++i) wanted.push_back(n.needs(i));
  return InlineFunction(arena, file, function, *arguments, AttributesWithDefaults(n.node()),
                        wanted);
}

void NoteCalls(const google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes,
               std::set<std::string>& called) {
  for (const onnx::NodeProto& node : nodes) {
    called.insert(node.op_type());
    for (const onnx::AttributeProto& attribute : node.attribute())
      NoteCalls(attribute.g().node(), called);
  }
}

}  // namespace

absl::Status AddFunctionRules(const ModelFile::Ptr& file, GradientRegistry& registry,
                              std::vector<std::string>& warnings) {
  const std::string suffix = "Grad";
  std::set<std::string> called;  // Helpers of the rules.
  for (const onnx::FunctionProto& function : file->proto().functions())
    NoteCalls(function.node(), called);
  bool found = false;
  for (const onnx::FunctionProto& function : file->proto().functions()) {
    const std::string& name = function.name();
    if (!name.ends_with(suffix) || name == suffix) {
      if (!called.contains(name))
        warnings.push_back(Text("`--custom-grads`: the function ", Quote(name), " of ",
                                file->label(),
                                " has no effect. To make it a rule, name it <Op>Grad."));
      continue;
    }
    found = true;
    registry.Add(function.domain() == "onnxgrad" ? "" : function.domain(),
                 name.substr(0, name.size() - suffix.size()),
                 [file, &function](Backward& n) { return Apply(file, function, n); });
  }
  if (found) return absl::OkStatus();
  return BadRule("`--custom-grads`: ", file->label(),
                 " has no function named <Op>Grad. Define one in "
                 "the operator's domain, or in the domain 'onnxgrad' for an ai.onnx operator.");
}

}  // namespace onnxgrad
