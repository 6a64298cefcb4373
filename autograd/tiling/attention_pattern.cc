#include "autograd/tiling/attention_pattern.h"

#include <algorithm>

#include "autograd/tiling/replay.h"
#include "base/dim.h"
#include "blocks/expansions/heads.h"

namespace onnxgrad {
namespace {

// Exporters need about ten, and the search for a product branches.
constexpr size_t kMostSteps = 16;

struct Factors {
  Value left;
  Value right;
  bool is_grouped = false;
};

std::optional<Factors> FactorsOf(Value product) {
  if (const Values factors = FactorsOfGroupedMatMul(product); !factors.empty())
    return Factors{factors[0], factors[1], true};
  const Node* node = ProducerIf(product, "MatMul");
  const auto is_batched = [product](Value x) {
    return x.has_rank() && x.rank() > 2 && x.rank() == product.rank();
  };
  if (node == nullptr || !product.has_rank() || !std::ranges::all_of(node->inputs, is_batched))
    return std::nullopt;
  return Factors{node->inputs[0], node->inputs[1]};
}

// Those that lead from the left factor to the product.
void AddNodesOfProduct(Value product, Value left, std::vector<const Node*>& nodes) {
  for (Value value = product; !Identical(value, left); value = nodes.back()->inputs[0])
    nodes.push_back(Producer(value));
}

bool IsSoftmax(const Node& node) {
  const NodeView n = View(node);
  return (node.Is("Softmax") ||
          (node.domain == kInternalDomain && node.op_type == "SafeSoftmax")) &&
         n.x().has_rank() && n.x().axis(n.Int("axis", -1)) == n.x().rank() - 1;
}

// Adds the steps that lead to `value`, the last first. `needs_softmax` until that is among them.
bool Trace(Value value, bool needs_softmax, AttentionPattern& found, size_t& attempts) {
  const Node* node = Producer(value);
  if (node == nullptr || !value.has_rank() || ++attempts > kMostSteps * kMostSteps) return false;
  if (!needs_softmax && FactorsOf(value)) {
    found.scores = value;
    return true;
  }
  // After the softmax, a hidden key's probability must stay zero.
  const bool is_step = !needs_softmax ? IsElementwise(*node)
                                      : IsSoftmax(*node) || node->Is("Cast") || node->Is("Mul") ||
                                            node->Is("Identity");
  if (!is_step || found.steps.size() == kMostSteps) return false;
  found.steps.push_back(node);
  for (const Value input : node->inputs) {
    if (input && Trace(input, needs_softmax && !IsSoftmax(*node), found, attempts)) return true;
    if (IsSoftmax(*node)) break;
  }
  found.steps.pop_back();
  return false;
}

// Whether the node adds axes only before the last two.
bool AddsLeadingAxes(const Node& node) {
  if (!node.Is("Unsqueeze")) return false;
  const std::optional<Ints> axes = node.inputs[1].constant_ints();
  const Value y = node.outputs[0];
  return axes &&
         std::ranges::all_of(*axes, [y](int64_t axis) { return y.axis(axis) < y.rank() - 2; });
}

// Takes in a mask's own computation as far as it has both axes, so that it is never whole either.
void AddOperand(Value operand, size_t depth, ValueSet& seen, AttentionPattern& found) {
  if (!operand || !seen.insert(operand.def()).second) return;
  const Node* node = Producer(operand);
  const auto is_ranked = [](Value input) { return !input || input.has_rank(); };
  if (node != nullptr && depth < kMostSteps && operand.has_rank() && Spans(operand, -1) &&
      Spans(operand, -2) && (IsElementwise(*node) || AddsLeadingAxes(*node)) &&
      std::ranges::all_of(node->inputs, is_ranked)) {
    for (const Value input : node->inputs) AddOperand(input, depth + 1, seen, found);
    found.masks.push_back(node);
  } else {
    found.inputs.push_back(operand);
  }
}

// The sizes of the scores are taken from the queries and keys, so nothing else may stretch them.
bool HasShapeOfScores(Value x, Value queries, Value keys) {
  Shape expected = queries.shape();
  expected.back() = keys.dim(-1);
  if (ShapesDiffer(x.type().shape, expected)) return false;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (expected[axis].Is(1) && !x.dim(axis).Is(1)) return false;
  }
  return true;
}

}  // namespace

bool Spans(Value x, int64_t axis) { return x.rank() >= -axis && !x.dim(axis).Is(1); }

std::optional<AttentionPattern> FindAttention(Value output) {
  const std::optional<Factors> second = FactorsOf(output);
  AttentionPattern found;
  size_t attempts = 0;
  if (!second || !Trace(second->left, /*needs_softmax=*/true, found, attempts)) return std::nullopt;
  const std::optional<Factors> first = FactorsOf(found.scores);
  if (!first || first->is_grouped != second->is_grouped ||
      !HasShapeOfScores(second->left, first->left, first->right)) {
    return std::nullopt;
  }
  std::ranges::reverse(found.steps);
  found.softmax =
      std::ranges::find_if(found.steps, [](const Node* node) { return IsSoftmax(*node); }) -
      found.steps.begin();
  found.is_grouped = first->is_grouped;
  found.inputs = {first->left, first->right, second->right};
  found.nodes = found.steps;
  AddNodesOfProduct(found.scores, first->left, found.nodes);
  AddNodesOfProduct(output, second->left, found.nodes);

  ValueSet seen = {found.scores.def()};
  for (const Node* step : found.steps) seen.insert(step->outputs[0].def());
  for (const Node* step : found.steps) {
    for (const Value input : step->inputs) AddOperand(input, 0, seen, found);
  }
  if (!std::ranges::all_of(found.inputs, &Value::has_rank)) return std::nullopt;
  return found;
}

}  // namespace onnxgrad
