#include "passes/memory/late_weights.h"

#include "blocks/barrier.h"
#include "ir/rewrite.h"
#include "passes/memory/recompute_plan.h"

namespace onnxgrad {
namespace {

// A copy of the nodes of `unpacking` that lead to `weight`.
Value Delayed(Value weight, const NodeSet& unpacking, const LoweredBarrier& barrier) {
  const Node* node = Producer(weight);
  if (!unpacking.contains(node)) return weight;
  Values inputs = node->inputs;
  for (Value& input : inputs) input = Delayed(input, unpacking, barrier);
  if (node->Is("DequantizeLinear")) inputs[1] = barrier.Hold(inputs[1]);
  return CopyWithInputs(*weight.arena(), *node, inputs).outputs[OutputIndex(weight)];
}

}  // namespace

Values DequantizeLate(Arena& arena, const Values& roots) {
  const NodeSet unpacking = ChooseDequantizations(TopologicalOrder(roots, nullptr));
  if (unpacking.empty()) return roots;
  const auto hook = [&](const Node& node, const Node&) -> std::optional<Values> {
    const bool is_product = node.Is("MatMul") || node.Is("Gemm") || node.Is("Conv");
    if (!is_product || unpacking.contains(&node) || !unpacking.contains(Producer(node.inputs[1])))
      return std::nullopt;
    const Arena::Origin origin(node);
    Values inputs = node.inputs;
    inputs[1] = Delayed(inputs[1], unpacking, LoweredBarrier(inputs[0]));
    return CopyWithInputs(arena, node, inputs).outputs;
  };
  return Rewriter(arena, hook).Run(roots);
}

}  // namespace onnxgrad
