#include "blocks/nodes.h"

#include <utility>

#include "base/dim.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "blocks/indexing.h"
#include "ir/schema.h"
#include "shape/inference.h"

namespace onnxgrad {
namespace {

bool ReadsPoison(const Node& node) {
  return AnyPoisoned(node.inputs) || std::ranges::any_of(Subgraphs(node), [](const Graph* graph) {
           return AnyPoisoned(graph->outputs);
         });
}

std::optional<std::string> CheckAgainstSchema(Arena& arena, const Node& node, size_t output_count) {
  const Schema* schema = arena.schemas().Find(node);
  if (output_count == 0) return "it has no output";
  if (schema == nullptr) {
    const bool misspelt = node.generated && node.domain.empty();
    return misspelt ? std::optional(Text("ONNX has no such operator.",
                                         DidYouMean(node.op_type, StandardOperators())))
                    : std::nullopt;
  }
  if (auto fault = schema->CheckArity(node, output_count)) return fault;
  if (auto fault = schema->CheckAttributes(node)) return fault;
  return schema->CheckTypes(node);
}

}  // namespace

Values AddNode(Arena& arena, Node node, std::vector<Type> hints) {
  const size_t count = hints.size();
  const auto poisoned = [&] { return Values(std::max<size_t>(count, 1), arena.Poison()); };
  if (ReadsPoison(node) || arena.node_count() > kMaxBuiltNodes) return poisoned();
  while (!node.inputs.empty() && !node.inputs.back() && !node.Is("Loop")) node.inputs.pop_back();

  const size_t faults = arena.faults().size();
  std::vector<Type> types;
  {
    const Arena::Origin origin(arena, "", [&node] { return Describe(node); });
    if (const auto fault = CheckAgainstSchema(arena, node, count)) {
      arena.Fail(*fault);
    } else {
      types = InferTypes(arena, node, count);
    }
  }
  if (arena.faults().size() > faults) return poisoned();
  for (size_t i = 0; i < count; ++i) types[i] = BothTypes(types[i], hints[i]);
  const Node& placed = *arena.NewNode(std::move(node), std::move(types));
  InferContents(placed);
  return placed.outputs;
}

Value WithShape(Value x, const std::optional<Shape>& shape) {
  if (!x || !shape || AnyPoisoned({x}) || SameShape(x.type().shape, shape)) return x;
  Type type = x.type();
  type.shape = shape;
  const Node copy{.op_type = "Identity", .inputs = {x}, .generated = true};
  return x.arena()->NewNode(copy, {BothTypes(type, x.type())})->outputs[0];
}

LoopBuilder::LoopBuilder(Value count) : arena_(*count.arena()) {
  inputs_ = {AsScalar(count), count.builder().Scalar(1, DType::kBool)};
  arena_.OpenGraph(/*is_loop_body=*/true);
  iteration_ = arena_.AddGraphInput(TensorType(DType::kInt64, Shape()));
  condition_ = arena_.AddGraphInput(TensorType(DType::kBool, Shape()));
}

Value LoopBuilder::Carry(Value initial, const Type& inside) {
  inputs_.push_back(initial);
  if (AnyPoisoned({initial})) return initial;
  return arena_.AddGraphInput(inside);
}

Values LoopBuilder::Finish(Values next_then_stacked) {
  const size_t count = next_then_stacked.size();
  for (Value& value : next_then_stacked) {
    if (!value) value = arena_.Fail("a loop's body returned an empty value");
  }
  next_then_stacked.insert(next_then_stacked.begin(), condition_);
  const Graph* body = arena_.CloseGraph(std::move(next_then_stacked));
  return Builder(&arena_).Op("Loop", {inputs_.begin(), inputs_.end()}, {{"body", body}}, count);
}

Values Repeat(Value count, const Values& initial, const LoopBody& body) {
  LoopBuilder loop(count);
  Values carried;
  for (const Value value : initial) {
    Type type = value.type();
    type.is_empty_sequence = false;
    carried.push_back(loop.Carry(value, type));
  }
  Values results = body(loop.iteration(), carried);
  for (size_t i = 0; i < std::min(initial.size(), results.size()); ++i) {
    results[i] = WithShape(results[i], initial[i].type().shape);
  }
  return loop.Finish(std::move(results));
}

Values Branch(Value condition, const std::function<Values()>& if_true,
              const std::function<Values()>& if_false) {
  Arena& arena = *condition.arena();
  const auto build = [&arena](const std::function<Values()>& body) {
    arena.OpenGraph();
    return arena.CloseGraph(body());
  };
  const Graph* first = build(if_true);
  const Graph* second = build(if_false);
  return condition.builder().Op(
      "If", {condition}, {{"then_branch", first}, {"else_branch", second}}, first->outputs.size());
}

}  // namespace onnxgrad
