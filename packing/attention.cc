#include "packing/attention.h"

#include "autograd/tiling/attention.h"
#include "base/dim.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"

namespace onnxgrad {
namespace {

using Pattern = AttentionPattern;

// The node's inputs after the pattern's. Later passes copy the graph, so a tile reads nothing else.
enum LayoutInput : uint8_t {
  kExamples,
  kPlaces,
  kFirstKeys,
  kLastKeys,
  kMembership,
  kIndex,
  kLayoutInputs
};

class PackedTile {
 public:
  PackedTile(const Pattern& pattern, const Values& inputs, const Tile& tile)
      : pattern_(pattern),
        inputs_(inputs),
        tile_(tile),
        grid_(Input(kIndex)),
        queries_{tile.Of(Input(kExamples), 0), tile.Of(Input(kPlaces), 0)} {
    const Value first_key = Op("ReduceMin", {tile.Of(Input(kFirstKeys), 0)});
    const Value last_key = Op("ReduceMax", {tile.Of(Input(kLastKeys), 0)});
    const Value first_example = Op("ReduceMin", {queries_.examples});
    const Value last_example = Op("ReduceMax", {queries_.examples});
    const Value membership = Op("Slice", {Input(kMembership), Concat({first_example, first_key}, 0),
                                          Concat({last_example, last_key}, 0) + 1});
    // Between a shared prefix and an example's own tokens lie those of other examples.
    const Value is_used = Op("ReduceMax", {membership, Ints{0}}, {{"keepdims", 0}}) > -1;
    const Value offsets = WithDim(Flat(Op("NonZero", {is_used})), 0, NewDim(*is_used.arena()));
    keys_ = offsets + first_key;
    bias_ = WithShape(Gather(Gather(membership, offsets, 1), queries_.examples - first_example),
                      Shape{tile.rows, keys_.dim(0)});
  }

  // The pattern's inputs, with the tile's own queries, keys and values.
  Values Parts() const {
    Values parts(inputs_.begin(), inputs_.end() - kLayoutInputs);
    parts[Pattern::kQueries] = tile_.Of(parts[Pattern::kQueries], -2);
    for (const size_t i : {Pattern::kKeys, Pattern::kValues})
      parts[i] = Gather(parts[i], keys_, -2);
    return parts;
  }

  Value Attend(Values parts) const {
    const Value key_places = Gather(Input(kPlaces), keys_);
    for (size_t i = Pattern::kValues + 1; i < parts.size(); ++i)
      parts[i] = MaskInTile(parts[i], key_places);
    Replay replay(pattern_.inputs, parts);
    for (const Node* node : pattern_.masks) replay.Run(*node);
    return MixInTile(pattern_, std::move(replay), parts[Pattern::kQueries],
                     SwapLastAxes(parts[Pattern::kKeys]), parts[Pattern::kValues], bias_);
  }

  // A gradient of the tile's keys or values, with zeros for the other tokens of the row. No key is
  // there twice, so whole rows can be looked up, which is far quicker than to scatter elements.
  Value InRow(Value gradient) const {
    const Value count = SizeOf(keys_, 0);
    const Value absent = Expand(count, {SizeOf(Input(kPlaces), 0)});
    const Value place_in_tile = Op("ScatterElements", {absent, keys_, Iota(count)});
    return Gather(Op("Pad", {gradient, Ints{0, 1}, Value(), Ints{-2}}), place_in_tile, -2);
  }

 private:
  Value Input(LayoutInput which) const { return inputs_[inputs_.size() - kLayoutInputs + which]; }

  Value MaskInTile(Value mask, Value key_places) const {
    const TokenAxes axes = AxesOfMask(mask);
    const int64_t key_axis = mask.rank() - 1;
    const auto of_keys = [&](Value x) {
      if (!Varies(mask, key_axis)) return x;
      return Gather(x, PlacesWithin(mask, key_axis, key_places, grid_.length()), key_axis);
    };
    // Gathering along the last axis is slow, so it comes where the tensor is smaller.
    return Varies(mask, axes.token) ? of_keys(grid_.Select(mask, axes, queries_))
                                    : grid_.Select(of_keys(mask), axes, queries_);
  }

  const Pattern& pattern_;
  const Values& inputs_;
  const Tile& tile_;
  TokenGrid grid_;
  ChosenTokens queries_;
  Value keys_;  // Their places in the row.
  Value bias_;  // [queries, keys]: hides the keys of other examples.
};

bool IsKeyOrValue(int64_t input) { return input == Pattern::kKeys || input == Pattern::kValues; }

Value AttendPacked(const Pattern& pattern, const Values& inputs, const Type& output) {
  const auto body = [&](const Tile& tile) {
    const PackedTile packed(pattern, inputs, tile);
    return Values{packed.Attend(packed.Parts())};
  };
  return OverTiles(SizeOf(inputs[Pattern::kQueries], -2), kQueriesInTile, {{output, Value(), -2}},
                   body)[0];
}

Values PackedGradients(const Pattern& pattern, const Rules& rules, const Values& inputs,
                       const Ints& wanted, Value dy) {
  std::vector<TiledResult> results;
  for (const int64_t i : wanted) {
    results.push_back({inputs[i].type(), ShapeOf(inputs[i]),
                       i == Pattern::kQueries ? std::optional(-2) : std::nullopt});
  }
  const auto body = [&](const Tile& tile) {
    const PackedTile packed(pattern, inputs, tile);
    const auto attend = [&packed](const Values& parts) { return packed.Attend(parts); };
    Values gradients = ValueAndGradients(rules, attend, packed.Parts(), wanted, tile.Of(dy, -2));
    gradients.erase(gradients.begin());
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (IsKeyOrValue(wanted[i])) gradients[i] = packed.InRow(gradients[i]);
    }
    return gradients;
  };
  return OverTiles(SizeOf(inputs[Pattern::kQueries], -2), kQueriesInTile, results, body, dy);
}

}  // namespace

bool IsSelfAttention(const TokenGrid& grid, const Pattern& pattern) {
  const auto has_tokens_at = [&](size_t input, int64_t from_end) {
    const Value x = pattern.inputs[input];
    const std::optional<TokenAxes> axes = grid.AxesOf(x);
    return axes && axes->run == 1 && axes->batch == 0 && axes->token == x.rank() + from_end;
  };
  if (!has_tokens_at(Pattern::kQueries, -2) || !has_tokens_at(Pattern::kKeys, -1) ||
      !has_tokens_at(Pattern::kValues, -2))
    return false;
  for (size_t i = Pattern::kValues + 1; i < pattern.inputs.size(); ++i) {
    const Value mask = pattern.inputs[i];
    for (int64_t axis = 0; axis < mask.rank() - 2; ++axis) {
      if (Varies(mask, axis) && (axis > 0 || !grid.PerExample(mask.dim(0)))) return false;
    }
  }
  return true;
}

Value PackedAttention(const Rules& rules, const std::shared_ptr<const Pattern>& pattern,
                      Values inputs, const Layout& layout, const KeyRange& keys,
                      const Type& output) {
  // A tile looks its keys up as rows.
  inputs[Pattern::kKeys] = SwapLastAxes(inputs[Pattern::kKeys]);
  inputs.insert(inputs.end(), {layout.tokens.examples, layout.tokens.places, keys.first, keys.last,
                               layout.membership, layout.index});
  const auto forward = [pattern](const Values& all, const Type& type) {
    return AttendPacked(*pattern, all, type);
  };
  const auto backward = [pattern, &rules](const Values& all, const Ints& wanted, Value dy) {
    return PackedGradients(*pattern, rules, all, wanted, dy);
  };
  return TiledAttention(inputs, output, {forward, backward});
}

}  // namespace onnxgrad
