#include "onnx_io/expand.h"

#include <algorithm>
#include <exception>

#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/expansions/expansions.h"
#include "ir/proto.h"
#include "ir/rewrite.h"
#include "ir/schema.h"
#include "onnx/defs/schema.h"
#include "onnx_io/import.h"

namespace onnxgrad {
namespace {

Arena& ArenaOf(const Node& node) { return *node.outputs.front().arena(); }

Expansion FindExpansion(const Node& node) {
  const auto found = AllExpansions().find({node.domain, node.op_type});
  return found == AllExpansions().end() ? nullptr : found->second;
}

// The body of the version that the node came from, since a later one may read it differently.
const Schema* SchemaWithBody(const Node& node) {
  if (!node.domain.empty()) return nullptr;
  for (const int opset : {node.opset, 0}) {
    const Schema* schema = ArenaOf(node).schemas().Find("", node.op_type, opset);
    if (schema != nullptr && schema->has_function_body() && !schema->CheckAttributes(node) &&
        !schema->CheckArity(node, node.outputs.size())) {
      return schema;
    }
  }
  return nullptr;
}

std::optional<onnx::FunctionProto> FunctionBody(const Node& node, const onnx::OpSchema& schema) {
  if (!schema.HasContextDependentFunction()) {
    return *schema.GetFunction(schema.function_opset_versions().back());
  }
  std::vector<onnx::TypeProto> types;
  for (const Value input : node.inputs) types.push_back(TypeToProto(input.type()));
  const onnx::NodeProto proto = StandaloneNode(node, node.outputs.size());
  onnx::FunctionProto function;
  try {
    if (schema.BuildContextDependentFunction(
            onnx::FunctionBodyBuildContextImpl(proto, types), function,
            schema.context_dependent_function_opset_versions().back())) {
      return function;
    }
  } catch (const std::exception& error) {
    ArenaOf(node).Fail(error.what());
  }
  return std::nullopt;
}

Values InlineFunctionBody(const Node& node) {
  Arena& arena = ArenaOf(node);
  const std::optional<onnx::FunctionProto> function =
      FunctionBody(node, SchemaWithBody(node)->proto());
  if (!function)
    return {arena.Fail("ONNX defines no function body for these types and attributes")};
  std::vector<bool> wanted;
  for (const Value output : node.outputs) wanted.push_back(!output.def()->omitted);
  return InlineFunction(arena, std::make_shared<ModelFile>(), *function, node.inputs,
                        AttributesWithDefaults(node), wanted);
}

}  // namespace

bool CanExpand(const Node& node) {
  return node.call || FindExpansion(node) != nullptr || SchemaWithBody(node) != nullptr;
}

Values ExpandNode(const Node& node) {
  Arena& arena = ArenaOf(node);
  const Arena::Origin origin(arena, node.name,
                             [&node] { return Text("expanding ", Describe(node)); });
  const Expansion expansion = FindExpansion(node);
  Values outputs = node.call              ? node.call(View(node))
                   : expansion != nullptr ? expansion(View(node))
                                          : InlineFunctionBody(node);
  if (AnyPoisoned(outputs)) return Values(node.outputs.size(), arena.Poison());
  outputs.resize(node.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Value output = node.outputs[i];
    if (output.def()->omitted) {
      outputs[i] = Value();
    } else if (!outputs[i]) {
      outputs[i] = arena.Fail(Text("onnxgrad cannot compute its output ", i));
    } else if (ShapesDiffer(output.type().shape, outputs[i].type().shape)) {
      outputs[i] =
          arena.Fail(Text("its inputs give ", outputs[i].type(), " for ", Describe(output)));
    }
  }
  return outputs;
}

std::optional<Values> TryExpand(const Node& node) {
  if (!CanExpand(node)) return std::nullopt;
  Faults& faults = ArenaOf(node).faults();
  const size_t before = faults.size();
  Values outputs = ExpandNode(node);
  if (faults.size() == before && !AnyPoisoned(outputs)) return outputs;
  faults.Truncate(before);
  return std::nullopt;
}

Values ExpandWhere(Arena& arena, const Values& roots,
                   const std::function<bool(const Node&)>& chosen) {
  const auto hook = [&](const Node& node, const Node& original) -> std::optional<Values> {
    if (!chosen(original) || AnyPoisoned(node.inputs)) return std::nullopt;
    return ExpandNode(node);
  };
  return Rewriter(arena, hook).Run(roots);
}

Attributes AttributesWithDefaults(const Node& node) {
  Attributes attributes = node.attributes;
  const Schema* schema = ArenaOf(node).schemas().Find(node);
  if (schema == nullptr) return attributes;
  for (const auto& [name, formal] : schema->proto().attributes()) {
    if (formal.default_value.has_type()) {
      attributes.emplace(name, PlainAttributeFromProto(formal.default_value));
    }
  }
  return attributes;
}

}  // namespace onnxgrad
