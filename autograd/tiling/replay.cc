#include "autograd/tiling/replay.h"

#include <limits>

#include "autograd/sweep.h"
#include "blocks/nodes.h"

namespace onnxgrad {

Replay::Replay(const Values& originals, const Values& stand_ins) {
  stand_ins_[nullptr] = Value();
  for (size_t i = 0; i < originals.size(); ++i) Set(originals[i], stand_ins[i]);
}

Value Replay::Run(const Node& node) {
  Node copy = node;
  for (Value& input : copy.inputs) input = (*this)[input];
  // Inference does not know these operators, whose output is much like their first input.
  Type hint;
  if (!node.domain.empty() && copy.inputs[0].has_rank()) {
    hint = copy.inputs[0].type();
    if (node.IsMicrosoft("MatMulNBits")) hint.shape->back() = node.outputs[0].dim(-1);
  }
  const Value result = AddNode(*node.outputs[0].arena(), std::move(copy), {hint})[0];
  Set(node.outputs[0], result);
  return result;
}

bool IsElementwise(const Node& node) {
  return node.domain.empty() &&
         IsOneOf(node.op_type, {"Add",      "And",   "Cast",        "Clip",
                                "Div",      "Equal", "Greater",     "GreaterOrEqual",
                                "Identity", "Less",  "LessOrEqual", "Max",
                                "Min",      "Mul",   "Neg",         "Not",
                                "Or",       "Sub",   "Tanh",        "Where"});
}

bool HasCustomRule(const Rules& rules, const Node& node) {
  const Rule* rule = rules.Find(node);
  return rule != nullptr && rule->is_custom;
}

Value ShapeNodeResult(const NodeView& n, Value sizes) {
  return Slice(sizes, 0, n.Int("start"), n.Int("end", std::numeric_limits<int64_t>::max()));
}

Values ValueAndGradients(const Rules& rules, const std::function<Value(const Values&)>& function,
                         Values inputs, const Ints& wanted, Value seed) {
  Arena& arena = *inputs[0].arena();
  // Copies, so that a value that is given twice gets a gradient for each place.
  Values sources;
  for (const int64_t i : wanted) sources.push_back(inputs[i] = Op("Identity", {inputs[i]}));
  const size_t first_id = arena.node_count();
  const Value result = function(inputs);
  if (AnyPoisoned({result})) return Values(wanted.size() + 1, result);
  Values all =
      Sweep::Run(arena, rules, {result}, {seed ? seed : FullLike(result, 1)}, sources, first_id);
  // An input may be read only by comparisons here, and get its gradient elsewhere.
  for (size_t i = 0; i < all.size(); ++i) {
    if (!all[i]) all[i] = ZerosLike(sources[i]);
  }
  all.insert(all.begin(), result);
  return all;
}

}  // namespace onnxgrad
