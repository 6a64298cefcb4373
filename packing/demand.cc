#include "packing/demand.h"

#include <algorithm>

#include "autograd/tiling/tiling.h"
#include "base/dim.h"
#include "blocks/indexing.h"
#include "blocks/likelihood.h"

namespace onnxgrad {

Demand::Demand(const TokenGrid& grid, const Values& roots, std::function<bool(Value)> is_known)
    : grid_(grid), is_known_(std::move(is_known)) {
  for (const Value root : roots) Add(root, Value());
}

void Demand::Add(Value value, Value needed) {
  const auto [entry, is_first] = needed_.try_emplace(value.def(), needed);
  Value& all = entry->second;
  if (!is_first && !Identical(all, needed)) all = all && needed ? all | needed : Value();
}

Value Demand::Of(const Values& values) const {
  Value all;
  for (const Value value : values) {
    const auto found = needed_.find(value.def());
    if (found == needed_.end()) continue;
    if (!found->second) return {};
    all = all && !Identical(all, found->second) ? all | found->second : found->second;
  }
  return all;
}

// The tokens at which a Where chooses the operand, or a Mul does not multiply it by zero.
Value Demand::PassedByGate(const Node& node, size_t operand,
                           const TokenGrid::OperandAxes& axes) const {
  if (!node.Is("Mul") && !(node.Is("Where") && operand > 0)) return {};
  const size_t place = node.Is("Mul") ? 1 - operand : 0;
  const std::optional<TokenAxes>& gate_axes = axes[place];
  if (!gate_axes || gate_axes->run > 1 || !is_known_(node.inputs[place])) return {};
  Value passes = Cast(node.inputs[place], DType::kBool);
  if (operand == 2) passes = Not(passes);
  const Value counts = grid_.ByToken(Indicator(passes, DType::kInt32), *gate_axes);
  return grid_.Spread(ReduceSum(counts, {1, 3}, /*keep_dims=*/false) > 0);
}

// The tokens that a tiled head, or a Gather or Slice of places, takes from the operand.
Value Demand::Picked(const Node& node, size_t operand) const {
  const NodeView n = View(node);
  const std::optional<TokenAxes> axes = grid_.AxesOf(n.x(operand));
  if (!axes || axes->run > 1) return {};
  if (const Value counts = CountsInTiledHead(node, operand)) {
    const bool are_rows = axes->batch == 0 && axes->token == n.x(operand).rank() - 2 &&
                          Same(Product(counts.shape()), Product(grid_.Fold(counts).shape()));
    return are_rows && is_known_(n.x(0)) ? grid_.Fold(counts) : Value();
  }
  const auto is_known = [this](Value x) { return !x || is_known_(x); };
  if (operand != 0 || !std::all_of(node.inputs.begin() + 1, node.inputs.end(), is_known)) return {};
  const bool are_merged = axes->batch == axes->token;
  const Value count =
      are_merged ? grid_.example_count() * grid_.place_count() : grid_.place_count();
  const std::optional<Ints> sliced = node.Is("Slice") ? n.x(3).constant_ints() : std::nullopt;
  Value picked;
  if (node.Is("Gather") && n.x().axis(n.Int("axis")) == axes->token) {
    picked = Flat(Gather(Iota(count), n.x(1)));
  } else if (sliced && sliced->size() == 1 && n.x().axis(sliced->front()) == axes->token) {
    picked = Op("Slice", {Iota(count), n.x(1), n.x(2), Ints{0}, n.x(4)});
  } else {
    return {};
  }
  const Value ones = Full(n.builder(), {ShapeOf(picked)}, 1, DType::kFloat32);
  const Value is_picked = ScatterAdd(count, picked, ones, 0) > 0;
  return are_merged ? grid_.Fold(is_picked) : grid_.Spread(is_picked);
}

void Demand::Visit(const Node& node) {
  if (node.Is("Shape") || node.Is("Size")) return;
  // That node only names the scores whose sum it hands on.
  if (node.domain == kInternalDomain && node.op_type == kCrossEntropySum)
    return Add(node.inputs[0], Value());
  for (const Graph* graph : Subgraphs(node)) {
    for (const Value captured : graph->captures) Add(captured, Value());
  }
  const std::optional<TokenGrid::OperandAxes> axes = grid_.AxesOfOperands(node);
  const Value needed = axes ? Of(node.outputs) : Value();
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Value x = node.inputs[i];
    if (!x || is_known_(x)) continue;
    if (!axes || !(*axes)[i] || !grid_.AxesOf(x)) {
      Add(x, Picked(node, i));
    } else if (const Value passes = PassedByGate(node, i, *axes)) {
      Add(x, needed ? needed & passes : passes);
    } else {
      Add(x, needed);
    }
  }
}

}  // namespace onnxgrad
