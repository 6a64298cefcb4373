#include "packing/layout.h"

#include <algorithm>
#include <limits>
#include <map>

#include "autograd/tiling/attention.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "ir/proto.h"
#include "passes/memory/recompute_plan.h"

namespace onnxgrad {
namespace {

// A key whose bias lies this far below the highest gets no probability. Older exports use -10000.
constexpr double kHidingBias = 5000;

Value Count(Value flags, const Ints& axes) {
  return ReduceSum(Indicator(flags, DType::kInt64), axes, /*keep_dims=*/false);
}

Value Extreme(const char* reduction, Value x, const Ints& axes, bool keep_dims = false) {
  return Op(reduction, {x, axes}, {{"keepdims", keep_dims}});
}

// What the steps read beside the scores.
Values OperandsOfSteps(const AttentionPattern& pattern) {
  ValueSet seen = {nullptr, pattern.scores.def()};
  Values operands;
  for (const Node* step : pattern.steps) {
    for (const Value input : step->inputs) {
      if (seen.insert(input.def()).second) operands.push_back(input);
    }
    seen.insert(step->outputs[0].def());
  }
  return operands;
}

// Equal for two attentions that treat their scores alike, as the layers of a model mostly do.
std::string KeyOfSteps(const AttentionPattern& pattern) {
  std::string key;
  Value scores = pattern.scores;
  for (const Node* step : pattern.steps) {
    key += step->op_type;
    for (const Value input : step->inputs)
      absl::StrAppend(&key, " ",
                      Identical(input, scores) ? 1 : reinterpret_cast<uintptr_t>(input.def()));
    for (const auto& [name, attribute] : step->attributes)
      key += AttributeToProto(name, attribute).SerializeAsString();
    scores = step->outputs[0];
  }
  return key;
}

// `x` is by token, and `owners` names an example for each of its tokens. Gives that example's part.
Value OfOwners(Value x, Value owners) {
  const Value indices = Expand(Unsqueeze(owners, {1, 3}), {ShapeOf(x)});
  return Op("GatherElements", {Expand(x, {ShapeOf(indices)}), indices}, {{"axis", 0}});
}

// What the queries of one attention see. All four are int64, for each token of the grid.
struct Sight {
  Value first_key;
  Value last_key;
  Value unkept_keys;  // How many it sees of those that the mask suggests to leave out.
  Value differences;  // How many of its biases differ from those of its owner.
};

class LayoutBuilder {
 public:
  LayoutBuilder(const TokenGrid& grid, const LayoutRequest& request)
      : grid_(grid), request_(request), places_(grid.Places()), examples_(grid.Examples()) {
    // With the first token, the row is never empty.
    const Value needed = request.needed | Equal(examples_ + places_, 0);
    suggested_ = request.is_real ? needed | request.is_real : needed | Not(needed);
    const Value last_needed = Extreme("ReduceMax", Where(needed, places_, -1), {1}, true);
    before_needed_ = suggested_ & (places_ <= last_needed);
    owners_ = request.may_share ? FirstWithSamePrefix() : grid.Spread(examples_);
  }

  Layout Build() const {
    std::map<std::string, size_t> known;
    std::vector<Sight> sights;
    Ints sight_of_attention;
    for (const AttentionPattern* pattern : request_.attentions) {
      const auto [entry, is_new] = known.try_emplace(KeyOfSteps(*pattern), sights.size());
      if (is_new) sights.push_back(SightOf(*pattern));
      sight_of_attention.push_back(static_cast<int64_t>(entry->second));
    }
    Value unkept_keys = grid_.Spread(places_ * 0);
    Value looks_ahead = unkept_keys;
    Value differences = unkept_keys + DifferencesOfSources();
    for (const Sight& sight : sights) {
      unkept_keys = unkept_keys + sight.unkept_keys;
      looks_ahead = looks_ahead + Max(sight.last_key - places_, 0);
      differences = differences + sight.differences;
    }
    const auto are_zero = [](Value counts, Value where) {
      return Equal(SumAll(Where(where, counts, 0)), 0);
    };
    const Value hides_padding = are_zero(unkept_keys, suggested_);
    const Value is_causal = hides_padding & are_zero(looks_ahead, suggested_);
    const Value shares = is_causal & are_zero(differences, before_needed_);
    const Value kept = Not(hides_padding) | before_needed_ | (suggested_ & Not(is_causal));

    Layout layout = RowOf(kept, Where(shares, owners_, examples_));
    const auto in_row = [&](Value key) {
      const Value index = Op("GatherElements", {layout.index, key}, {{"axis", 1}});
      return Flat(grid_.Select(index, {}, layout.tokens));
    };
    std::vector<KeyRange> ranges;
    for (const Sight& sight : sights)
      ranges.push_back({in_row(sight.first_key), in_row(sight.last_key)});
    for (const int64_t sight : sight_of_attention) layout.keys.push_back(ranges[sight]);
    return layout;
  }

 private:
  // The sources that differ between examples.
  Values SourcesByToken() const {
    Values sources;
    for (const auto& [value, axes] : request_.sources) {
      if (Varies(value, axes.batch)) sources.push_back(grid_.ByToken(value, axes));
    }
    return sources;
  }

  // For each token, the first example that has the same tokens up to there. Of a wide source, only
  // the first feature is compared here.
  Value FirstWithSamePrefix() const {
    const auto agree = [](Value x) { return Equal(Unsqueeze(x, {1}), x); };
    Value is_same = agree(suggested_);  // [examples, other examples, places]
    for (const Value source : SourcesByToken())
      is_same = is_same & agree(Squeeze(Slice(Slice(source, 1, 0, 1), 3, 0, 1), {1, 3}));
    const Value first_difference =
        Extreme("ReduceMin", Where(is_same, grid_.place_count(), places_), {2}, true);
    const Value may_own = (places_ < first_difference) & before_needed_;
    return Extreme("ReduceMin", Where(may_own, examples_, Unsqueeze(examples_, {2})), {1});
  }

  Value DifferencesOfSources() const {
    Value differences = places_.builder().Index(0);
    for (const Value source : request_.may_share ? SourcesByToken() : Values()) {
      if (source.dim(1).Is(1) && source.dim(3).Is(1)) continue;
      differences = differences + Count(Not(Equal(source, OfOwners(source, owners_))), {1, 3});
    }
    return differences;
  }

  // The biases have a query and a key axis, so they too are computed in tiles.
  Sight SightOf(const AttentionPattern& pattern) const {
    Shape shape = suggested_.shape();
    shape.insert(shape.begin(), 4);
    const Value all = OverTiles(
        grid_.place_count(), kQueriesInTile, {{TensorType(DType::kInt64, shape), Value(), 2}},
        [&](const Tile& tile) { return Values{SightInTile(pattern, tile)}; })[0];
    const auto part = [all](int64_t index) { return Gather(all, all.builder().Index(index)); };
    return {part(0), part(1), part(2), part(3)};
  }

  Value SightInTile(const AttentionPattern& pattern, const Tile& tile) const {
    Values inputs = pattern.inputs;
    for (size_t i = AttentionPattern::kValues + 1; i < inputs.size(); ++i)
      inputs[i] = QueriesOfMask(tile, inputs[i], grid_.length());
    Replay replay(pattern.inputs, inputs);
    for (const Node* node : pattern.masks) replay.Run(*node);
    const Value owners = tile.Of(owners_, 1);
    const auto by_query = [&](Value x) {
      return Expand(grid_.ByToken(x, AxesOfMask(x)),
                    {grid_.example_count(), 1, SizeOf(owners, 1), grid_.place_count()});
    };

    const Value bias = by_query(Cast(BiasOfScores(pattern, replay), DType::kFloat32));
    const Value sees = Not(bias < Extreme("ReduceMax", bias, {3}, true) - kHidingBias);
    Value differs = Not(Equal(sees, OfOwners(sees, owners)));
    for (const Value operand : OperandsOfSteps(pattern)) {
      if (!Varies(operand, AxesOfMask(operand).batch)) continue;
      const Value own = by_query(replay[operand]);
      differs = differs | (sees & Not(Equal(own, OfOwners(own, owners))));
    }
    const Values parts = {Extreme("ReduceMin", Where(sees, places_, grid_.place_count()), {1, 3}),
                          Extreme("ReduceMax", Where(sees, places_, 0), {1, 3}),
                          Count(sees & Not(Unsqueeze(suggested_, {1, 2})), {1, 3}),
                          Count(differs, {1, 3})};
    Values stacked;
    for (const Value part : parts)
      stacked.push_back(Unsqueeze(WithShape(part, owners.type().shape), {0}));
    return Concat(stacked, 0);
  }

  Layout RowOf(Value kept, Value owners) const {
    const Builder builder = kept.builder();
    const Value is_own = Flat(kept & Equal(owners, examples_));
    const Value positions = TruePlaces(is_own, kPackedTokens);
    const Value examples = positions / grid_.place_count();
    const Value places = positions - examples * grid_.place_count();
    const Value ranks =
        Op("CumSum", {Indicator(is_own, DType::kInt64), builder.Index(0)}, {{"exclusive", 1}});
    const Value index = Where(kept, Gather(ranks, owners * grid_.place_count() + places_), -1);
    const Value is_member = Equal(Gather(index, places, 1), Iota(SizeOf(positions, 0)));
    return {{examples, places},
            index,
            Where(is_member, builder.Scalar(0, DType::kFloat32),
                  -std::numeric_limits<double>::infinity())};
  }

  const TokenGrid& grid_;
  const LayoutRequest& request_;
  Value places_;
  Value examples_;
  Value suggested_;      // The tokens to keep, if no query among them sees another.
  Value before_needed_;  // Those to keep if no query sees a later token either.
  Value owners_;         // For those, the example that would compute each token.
};

}  // namespace

TokenAxes AxesOfMask(Value mask) { return {mask.rank() > 2 ? 0 : -1, mask.rank() - 2}; }

Layout LayOutTokens(const TokenGrid& grid, const LayoutRequest& request) {
  return LayoutBuilder(grid, request).Build();
}

}  // namespace onnxgrad
