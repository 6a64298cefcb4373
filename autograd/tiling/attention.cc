// Attention for a tile of queries at a time. Nothing but its inputs waits for the backward pass.

#include <algorithm>
#include <memory>

#include "autograd/activity.h"
#include "autograd/tiling/attention_pattern.h"
#include "autograd/tiling/replay.h"
#include "autograd/tiling/tiling.h"
#include "base/dim.h"
#include "blocks/expansions/heads.h"
#include "blocks/indexing.h"
#include "blocks/tiles.h"
#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

using Pattern = AttentionPattern;

constexpr int64_t kTileRows = 128;
constexpr char kForward[] = "TiledAttention";
constexpr char kBackward[] = "TiledAttentionGrad";

bool HasRows(const Values& inputs, size_t index) {
  return index == Pattern::kQueries || (index > Pattern::kValues && Spans(inputs[index], -2));
}

bool HasRowsForSure(const Values& inputs, size_t index) {
  return Same(inputs[index].dim(-2), inputs[Pattern::kQueries].dim(-2));
}

Values TileOfInputs(const Tile& tile, const Values& inputs) {
  Values parts = inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!HasRows(inputs, i)) continue;
    const Value x = inputs[i];
    // A mask may turn out to have one row for all.
    parts[i] = HasRowsForSure(inputs, i)
                   ? tile.Of(x, -2)
                   : Slice(x, x.axis(-2), Min(tile.start, SizeOf(x, -2) - 1), tile.end);
  }
  parts[Pattern::kQueries] = tile.AfterPreviousTile(parts[Pattern::kQueries]);
  return parts;
}

// The number of keys after which a mask hides all from each query of the tile: what it adds to a
// score is so low that the probability is exactly zero. Empty if there is no mask over the keys.
Value VisibleKeys(const Pattern& pattern, Replay replay, Value key_count) {
  constexpr double kHidden = -1e30;
  constexpr double kVisible = -1e20;
  Value mask = key_count.builder().Scalar(0, pattern.scores.dtype());
  replay.Set(pattern.scores, mask);
  for (size_t i = 0; i < pattern.softmax; ++i) mask = replay.Run(*pattern.steps[i]);
  if (!mask.has_rank() || !Spans(mask, -1)) return {};
  const Value rows = Rows(Cast(mask, DType::kFloat32));
  const Value by_key = Flat(Op("ReduceMax", {rows, Ints{0}}));
  const Value by_query = Op("ReduceMax", {rows, Ints{1}});
  const Value visible = Op("ReduceMax", {Where(by_key < kHidden, 0, Iota(key_count) + 1)});
  // A query that sees no key gives all of them the same weight.
  return Where(Flat(Op("ReduceMin", {by_query})) > kVisible, visible, key_count);
}

Value Attend(const Pattern& pattern, const Values& inputs) {
  const Value queries = inputs[Pattern::kQueries];
  Value keys = inputs[Pattern::kKeys];
  Value values = inputs[Pattern::kValues];
  Replay replay(pattern.inputs, inputs);
  for (const Node* node : pattern.masks) replay.Run(*node);

  // With pinned dims, all shapes must stay constants.
  const Value visible =
      queries.dim(-2).constant() ? Value() : VisibleKeys(pattern, replay, SizeOf(keys, -1));
  if (visible) {
    const Dim all = keys.dim(-1);
    const Dim fewer = NewDim(*keys.arena());
    const auto cut = [&](Value x, int64_t axis) { return Slice(x, x.axis(axis), 0, visible); };
    keys = WithDim(cut(keys, -1), -1, fewer);
    values = WithDim(cut(values, -2), -2, fewer);
    ValueSet done = {nullptr, pattern.scores.def()};
    for (const Node* step : pattern.steps) {
      for (const Value input : step->inputs) {
        if (!done.insert(input.def()).second || !Spans(replay[input], -1)) continue;
        const Value part = cut(replay[input], -1);
        replay.Set(input, Same(replay[input].dim(-1), all) ? WithDim(part, -1, fewer) : part);
      }
      done.insert(step->outputs[0].def());
    }
  }

  const auto multiply = pattern.is_grouped ? GroupedMatMul : MatMul;
  Value result = multiply(queries, keys);
  replay.Set(pattern.scores, result);
  for (const Node* step : pattern.steps) {
    result = replay.Run(*step);
    // Or the sweep would allow for a mask that stretches the scores.
    if (std::optional<Shape>& shape = result.def()->type.shape) {
      shape->end()[-2] = queries.dim(-2);
      shape->back() = keys.dim(-1);
    }
  }
  return multiply(result, values);
}

Values ExpandForward(const Pattern& pattern, const NodeView& n) {
  const Value queries = n.x(Pattern::kQueries);
  return OverTiles(
      SizeOf(queries, -2), kTileRows, {{n.y().type(), Value(), -2}},
      [&](const Tile& tile) { return Values{Attend(pattern, TileOfInputs(tile, n.inputs()))}; });
}

// The node has the forward one's inputs, then the output's gradient.
Values ExpandBackward(const Pattern& pattern, const Rules& rules, const NodeView& n) {
  const Values inputs(n.inputs().begin(), n.inputs().end() - 1);
  const Value dy = n.inputs().back();
  const Ints wanted = n.IntList(kWanted);
  std::vector<TiledResult> results;
  for (const int64_t i : wanted)
    results.push_back({inputs[i].type(), ShapeOf(inputs[i]),
                       HasRows(inputs, i) ? std::optional(-2) : std::nullopt});
  const auto attend = [&pattern](const Values& parts) { return Attend(pattern, parts); };
  const auto body = [&](const Tile& tile) {
    const Values all =
        ValueAndGradients(rules, attend, TileOfInputs(tile, inputs), wanted, tile.Of(dy, -2));
    return Values(all.begin() + 1, all.end());
  };
  Values gradients = OverTiles(SizeOf(inputs[Pattern::kQueries], -2), kTileRows, results, body, dy);
  for (size_t i = 0; i < wanted.size(); ++i) gradients[i] = Cast(gradients[i], n.y(i).dtype());
  return gradients;
}

Grads TiledAttentionRule(Backward& n) {
  Ints wanted;
  std::vector<Type> types;
  for (size_t i = 0; i < n.inputs().size(); ++i) {
    if (!n.needs(i)) continue;
    wanted.push_back(static_cast<int64_t>(i));
    types.push_back(n.x(i).type());
  }
  Node backward{.domain = kInternalDomain,
                .op_type = kBackward,
                .inputs = n.inputs(),
                .attributes = {{kWanted, wanted}},
                .generated = true,
                .call = n.node().call};
  backward.inputs.push_back(n.dy());
  const Values& found = n.builder().arena()->NewNode(std::move(backward), types)->outputs;
  Grads gradients(n.inputs().size());
  for (size_t i = 0; i < wanted.size(); ++i) gradients[wanted[i]] = found[i];
  return gradients;
}

class AttentionTiling {
 public:
  AttentionTiling(Arena& arena, const Rules& rules, const Values& roots, const Values& sources,
                  bool expects_long_sequences)
      : arena_(arena), rules_(rules), activity_(rules, {roots[0]}, sources) {
    const std::vector<const Node*> nodes = TopologicalOrder(roots, nullptr);
    for (const Value root : roots) ++readers_[root.def()];
    for (const Node* node : nodes) {
      for (const Value input : Dependencies(*node))
        readers_[input.def()] += node->Is("Shape") ? 0 : 1;
    }
    for (const Node* node : nodes) {
      std::optional<Pattern> found = FindAttention(node->outputs[0]);
      if (!found || !IsLong(*found, expects_long_sequences) || !CanTile(*found, *node)) continue;
      const auto pattern = by_output_[node] = std::make_shared<const Pattern>(*std::move(found));
      by_scores_[pattern->scores.def()] = pattern;
      for (const Node* step : pattern->steps) by_scores_[step->outputs[0].def()] = pattern;
    }
  }

  Values Run(const Values& roots) { return by_output_.empty() ? roots : rewriter_.Run(roots); }

 private:
  static bool IsLong(const Pattern& pattern, bool if_unknown) {
    const std::optional<int64_t> rows = pattern.inputs[Pattern::kQueries].dim(-2).constant();
    const std::optional<int64_t> keys = pattern.inputs[Pattern::kKeys].dim(-1).constant();
    const bool is_short = (rows && rows <= 2 * kTileRows) || (keys && keys <= 2 * kTileRows);
    return !is_short && (rows || if_unknown);
  }

  bool CanTile(const Pattern& pattern, const Node& last) {
    for (const Node* node : pattern.nodes) {
      // What another node reads exists whole anyway.
      if (HasCustomRule(rules_, *node) || (node != &last && readers_[node->outputs[0].def()] != 1))
        return false;
    }
    const Values& inputs = pattern.inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (activity_.IsActive(inputs[i]) && HasRows(inputs, i) && !HasRowsForSure(inputs, i))
        return false;
    }
    return std::ranges::none_of(pattern.masks,
                                [this](const Node* node) { return HasCustomRule(rules_, *node); });
  }

  std::optional<Values> Visit(const Node& node, const Node& original) {
    const Arena::Origin origin(node);
    if (node.Is("Shape") && by_scores_.contains(original.inputs[0].def())) {
      const Values inputs = rewriter_.Mapped(by_scores_.at(original.inputs[0].def())->inputs);
      const Value queries = inputs[Pattern::kQueries];
      return Values{ShapeNodeResult(
          View(node), JoinSizes(queries.builder(), {ShapeOf(queries, 0, queries.rank() - 1),
                                                    SizeOf(inputs[Pattern::kKeys], -1)}))};
    }
    const auto found = by_output_.find(&original);
    if (found == by_output_.end()) return std::nullopt;
    const auto expand = [pattern = found->second, &rules = rules_](const NodeView& n) {
      return n.op_type() == kForward ? ExpandForward(*pattern, n)
                                     : ExpandBackward(*pattern, rules, n);
    };
    return arena_
        .NewNode({.domain = kInternalDomain,
                  .op_type = kForward,
                  .inputs = rewriter_.Mapped(found->second->inputs),
                  .generated = true,
                  .call = expand},
                 {node.outputs[0].type()})
        ->outputs;
  }

  Arena& arena_;
  const Rules& rules_;
  const Activity activity_;
  absl::flat_hash_map<const ValueDef*, size_t> readers_;  // Of more than the shape.
  absl::flat_hash_map<const Node*, std::shared_ptr<const Pattern>> by_output_;
  absl::flat_hash_map<const ValueDef*, std::shared_ptr<const Pattern>> by_scores_;
  Rewriter rewriter_{
      arena_, [this](const Node& node, const Node& original) { return Visit(node, original); }};
};

}  // namespace

Values TileAttention(Arena& arena, const Rules& rules, const Values& roots, const Values& sources,
                     bool expects_long_sequences) {
  return AttentionTiling(arena, rules, roots, sources, expects_long_sequences).Run(roots);
}

void AddTiledAttentionRule(Rules& rules) {
  rules.Add(kInternalDomain, kForward, TiledAttentionRule);
}

}  // namespace onnxgrad
