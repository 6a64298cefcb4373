#include "ir/rewrite.h"

#include <algorithm>
#include <utility>

#include "base/dtype.h"

namespace onnxgrad {

const Node& CopyWithInputs(Arena& arena, Node node, Values inputs) {
  const Values originals = node.outputs;
  std::vector<Type> types;
  for (const Value output : originals) types.push_back(output.type());
  node.inputs = std::move(inputs);
  const Node& copy = *arena.NewNode(std::move(node), std::move(types));
  for (size_t i = 0; i < originals.size(); ++i) {
    copy.outputs[i].def()->name = originals[i].def()->name;
    copy.outputs[i].def()->omitted = originals[i].def()->omitted;
    copy.outputs[i].def()->contents = originals[i].def()->contents;
  }
  return copy;
}

Value Rewriter::Mapped(Value value) const {
  const auto found = replacements_.find(value.def());
  return found == replacements_.end() ? value : found->second;
}

Values Rewriter::Mapped(const Values& values) const {
  Values mapped;
  mapped.reserve(values.size());
  for (const Value value : values) mapped.push_back(Mapped(value));
  return mapped;
}

Values Rewriter::Run(const Values& roots, size_t first_id) {
  for (const Node* node : TopologicalOrder(roots, arena_.scope(), first_id)) Visit(*node);
  return Mapped(roots);
}

Values Rewriter::Inline(const Graph& graph, const Values& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) Substitute(graph.inputs[i], inputs[i]);
  for (const Node* node : TopologicalOrder(graph.outputs, &graph)) Visit(*node);
  return Mapped(graph.outputs);
}

Values Rewriter::OpenCopy(const Graph& graph) {
  arena_.OpenGraph(graph.is_loop_body);
  Values inputs;
  for (const Value input : graph.inputs) {
    inputs.push_back(arena_.AddGraphInput(input.type(), input.def()->name));
  }
  return Inline(graph, inputs);
}

const Node& Rewriter::Copy(const Node& original) {
  Values inputs = Mapped(original.inputs);
  if (original.scope == arena_.scope() && Subgraphs(original).empty() &&
      std::ranges::equal(inputs, original.inputs, Identical)) {
    return original;
  }
  Node node = original;
  for (auto& [name, attribute] : node.attributes) {
    if (auto* graph = std::get_if<const Graph*>(&attribute.content)) {
      *graph = arena_.CloseGraph(OpenCopy(**graph));
    }
  }
  return CopyWithInputs(arena_, std::move(node), std::move(inputs));
}

void Rewriter::Visit(const Node& original) {
  const Node& node = Copy(original);
  const size_t first_new = arena_.node_count();
  const std::optional<Values> replaced = hook_ ? hook_(node, original) : std::nullopt;
  if (!replaced && &node == &original) return;
  for (size_t i = 0; i < original.outputs.size(); ++i) {
    const Value old = original.outputs[i];
    const Value result =
        replaced && i < replaced->size() && (*replaced)[i] ? (*replaced)[i] : node.outputs[i];
    if (const Node* producer = Producer(result); producer != nullptr && producer->id >= first_new) {
      result.def()->type = BothTypes(old.type(), result.type());
      if (!old.def()->name.empty()) result.def()->name = old.def()->name;
    }
    Substitute(old, result);
  }
}

}  // namespace onnxgrad
