// com.microsoft's Attention, MultiHeadAttention and RotaryEmbedding.

#include <algorithm>

#include "blocks/expansions/expansions.h"
#include "blocks/expansions/heads.h"
#include "blocks/expansions/node_check.h"
#include "blocks/indexing.h"
#include "ir/graph.h"

namespace onnxgrad {
namespace {

// Queries, keys and values, as heads.
struct Projections {
  Value queries;
  Value keys;
  Value values;
};

// The keys that a mask lets through, in a shape that broadcasts to that of `scores`.
Value UnmaskedKeys(Value mask, Value scores) {
  if (mask.rank() == 3) return Unsqueeze(mask > 0, {1});
  if (mask.rank() == 2) return Unsqueeze(mask > 0, {1, 2});
  // A list starts with each sequence's end. If it is twice as long as the batch, the starts follow.
  const Value bounds = Cast(mask, DType::kInt64);
  const Value batch = SizeOf(scores, 0);
  const Value keys = Iota(SizeOf(scores, 3));
  const Value before_end = keys < AlongAxis(Slice(bounds, 0, 0, batch), 0, 4);
  if (Same(mask.dim(0), scores.dim(0))) return before_end;
  const Value count = SizeOf(bounds, 0);
  const Value starts =
      Where(Equal(count, batch * 2), Gather(bounds, Iota(batch) + (count - batch)), 0);
  return before_end & (keys >= AlongAxis(starts, 0, 4));
}

// Puts past keys and values before the new ones, and returns the scores that go into softmax.
Value MaskedScores(const NodeView& n, Projections& heads, Value mask, Value bias, Value past_keys,
                   Value past_values) {
  if (past_keys) {
    heads.keys = Concat({past_keys, heads.keys}, 2);
    heads.values = Concat({past_values, heads.values}, 2);
  }
  Value scores = AttentionScores(heads.queries, heads.keys, n.Float("scale"));
  if (bias) scores = scores + Cast(bias, scores.dtype());
  if (mask) {
    const Value penalty = n.builder().Scalar(n.Float("mask_filter_value", -10000), scores.dtype());
    scores = scores + Where(UnmaskedKeys(mask, scores), 0, penalty);
  }
  if (n.Int("unidirectional") == 1) {
    const Value query_count = SizeOf(scores, 2);
    const Value key_count = SizeOf(scores, 3);
    Value last = Unsqueeze(Iota(query_count), {1});
    if (past_keys) last = last + SizeOf(past_keys, 2);
    // The last query sees every key, even if there are more keys than queries.
    last = Where(Equal(Unsqueeze(Iota(query_count), {1}), query_count - 1), key_count, last);
    scores = KeepScores(Iota(key_count) <= last, scores);
  }
  return scores;
}

Values Attention(const NodeView& n) {
  const Value weights = n.x(1);
  const Value past = n.x(4);
  const int64_t head_count = n.Int("num_heads");
  const Ints sizes = n.IntList("qkv_hidden_sizes");
  NodeCheck check(n);
  check
      .Inputs(2, {{"input", {3}},
                  {"weights", {2}},
                  {"bias", {1}},
                  {"mask_index", {1, 2, 3}},
                  {"past", {5}},
                  {"attention_bias", {4}}})
      .OnlyAttributes({"num_heads", "scale", "unidirectional", "mask_filter_value",
                       "qkv_hidden_sizes", "do_rotary", "rotary_embedding_dim",
                       "past_present_share_buffer"})
      .Unset({"do_rotary", "past_present_share_buffer"})
      .Positive("num_heads")
      .HasShape(past, {2, n.x().dim(0), head_count, Dim(), Dim()});
  if (check.failed()) return check.Refusal();
  const auto fits = [head_count](int64_t size) { return size > 0 && MayDivide(head_count, size); };
  check.That(sizes.empty() ? MayDivide(3 * head_count, weights.dim(1))
                           : sizes.size() == 3 && std::ranges::all_of(sizes, fits) &&
                                 !Differ(Dim(sizes[0]) + sizes[1] + sizes[2], weights.dim(1)),
             "the columns of its weights must split into queries, keys and values of num_heads "
             "heads each, as qkv_hidden_sizes says or else evenly");
  if (check.failed()) return check.Refusal();

  Value projected = MatMul(n.x(), weights);
  if (n.x(2)) projected = projected + n.x(2);
  const Builder builder = n.builder();
  const Values parts = sizes.empty()
                           ? builder.Op("Split", {projected}, {{"axis", 2}, {"num_outputs", 3}}, 3)
                           : builder.Op("Split", {projected, sizes}, {{"axis", 2}}, 3);
  Projections heads = {SplitHeads(parts[0], head_count), SplitHeads(parts[1], head_count),
                       SplitHeads(parts[2], head_count)};
  const auto of_past = [&](int64_t i) { return past ? Gather(past, builder.Index(i)) : Value(); };
  const Value scores = MaskedScores(n, heads, n.x(3), n.x(5), of_past(0), of_past(1));
  Values outputs = {MixValues(Op("Softmax", {scores}), heads.values)};
  if (n.y(1)) {
    outputs.push_back(Concat({Unsqueeze(heads.keys, {0}), Unsqueeze(heads.values, {0})}, 0));
  }
  return outputs;
}

// MultiHeadAttention's first three inputs, in any of their layouts.
Projections ReadProjections(const NodeView& n, NodeCheck& check) {
  const Value query = n.x(0);
  const Value key = n.x(1);
  const Value value = n.x(2);
  const int64_t head_count = n.Int("num_heads");
  const auto unpack = [&](Value packed, int64_t count, int64_t index) {
    check.HasShape(packed, {query.dim(0), Dim(), head_count, count, Dim()});
    return Transpose(Gather(packed, n.builder().Index(index), 3), {0, 2, 1, 3});
  };
  const auto as_heads = [&](Value x) {
    if (x.rank() == 4) {
      check.HasShape(x, {query.dim(0), head_count, Dim(), Dim()});
      return x;
    }
    check.That(MayDivide(head_count, x.dim(2)), "its num_heads must divide the hidden sizes");
    return check.failed() ? x : SplitHeads(x, head_count);
  };
  if (query.rank() == 5 && !key && !value) {
    return {unpack(query, 3, 0), unpack(query, 3, 1), unpack(query, 3, 2)};
  }
  if (query.rank() == 3 && key && key.rank() == 5 && !value) {
    return {as_heads(query), unpack(key, 2, 0), unpack(key, 2, 1)};
  }
  check.That(query.rank() == 3 && key && value && key.rank() == value.rank(),
             "it needs a packed query alone, a query and a packed key, or a query with a key and a "
             "value of equal rank");
  if (check.failed()) return {};
  return {as_heads(query), as_heads(key), as_heads(value)};
}

void AddProjectionBias(const NodeView& n, Projections& heads, NodeCheck& check) {
  const Value bias = n.x(3);
  const int64_t head_count = n.Int("num_heads");
  check.HasShape(bias, {(heads.queries.dim(3) * 2 + heads.values.dim(3)) * head_count});
  if (check.failed()) return;
  const Value hidden = SizeOf(heads.queries, 3) * head_count;
  const auto add = [&](Value& x, int64_t index) {
    const Value start = hidden * index;
    const Value size = SizeOf(x, 3);
    x = x + Reshape(Slice(bias, 0, start, start + size * head_count), {head_count, 1, size});
  };
  add(heads.queries, 0);
  // Keys and values that arrive as heads come from a cache, and have their bias already.
  if (n.x(1) && n.x(1).rank() == 4) return;
  add(heads.keys, 1);
  add(heads.values, 2);
}

Values MultiHeadAttention(const NodeView& n) {
  NodeCheck check(n);
  check
      .Inputs(1, {{"query", {3, 5}},
                  {"key", {3, 4, 5}},
                  {"value", {3, 4}},
                  {"bias", {1}},
                  {"key_padding_mask", {1, 2, 3}},
                  {"attention_bias", {4}},
                  {"past_key", {4}},
                  {"past_value", {4}}})
      .OnlyAttributes({"num_heads", "scale", "unidirectional", "mask_filter_value"})
      .Positive("num_heads")
      .That(!n.x(6) == !n.x(7), "it needs both past_key and past_value, or none");
  if (check.failed()) return check.Refusal();
  Projections heads = ReadProjections(n, check);
  if (n.x(3)) AddProjectionBias(n, heads, check);
  if (check.failed()) return check.Refusal();
  const Value scores = MaskedScores(n, heads, n.x(4), n.x(5), n.x(6), n.x(7));
  return {MixValues(Op("Softmax", {scores}), heads.values), heads.keys, heads.values,
          Cast(scores, n.x().dtype())};
}

Values RotaryEmbedding(const NodeView& n) {
  const Value x = n.x();
  const Value cosines = n.x(2);
  const int64_t rotated = n.Int("rotary_embedding_dim");
  NodeCheck check(n);
  check
      .Inputs(
          4,
          {{"input", {3, 4}}, {"position_ids", {0, 1, 2}}, {"cos_cache", {2}}, {"sin_cache", {2}}})
      .OnlyAttributes(
          {"interleaved", "num_heads", "rotary_embedding_dim", "is_packed_batching", "scale"})
      .Unset({"is_packed_batching"})
      .That(n.Float("scale", 1) == 1, "its attribute 'scale' is supported only as 1")
      .That(!cosines.dim(1).Is(0) && (rotated == 0 || !Differ(cosines.dim(1) * 2, rotated)),
            "its caches must be half as wide as rotary_embedding_dim, and not empty");
  if (check.failed()) return check.Refusal();
  const bool merged = x.rank() == 3;
  if (merged && rotated != 0) {
    check.Positive("num_heads")
        .That(MayDivide(n.Int("num_heads"), x.dim(2)), "its num_heads must divide the hidden size");
  } else if (const auto width = (cosines.dim(1) * 2).constant(); merged && width) {
    check.That(MayDivide(*width, x.dim(2)), "twice its caches' width must divide the hidden size");
  }
  Value positions = n.x(1);
  if (positions.rank() == 1) check.HasShape(positions, {1});
  if (check.failed()) return check.Refusal();

  Value heads = x;
  if (merged) {
    heads = rotated != 0 ? SplitHeads(x, n.Int("num_heads"))
                         : SplitHeads(x, SizeOf(x, 2) / (SizeOf(cosines, 1) * 2));
  }
  // A single position is that of the first token.
  if (positions.rank() < 2) positions = Cast(positions, DType::kInt64) + Iota(SizeOf(heads, 2));
  const Value y = RotateHeads(heads, cosines, n.x(3), positions, n.Int("interleaved") == 1);
  return {merged ? ReshapeLike(MergeHeads(y), x) : y};
}

}  // namespace

void AddFusedAttentionExpansions(Expansions& table) {
  table[{kMicrosoftDomain, "Attention"}] = Attention;
  table[{kMicrosoftDomain, "MultiHeadAttention"}] = MultiHeadAttention;
  table[{kMicrosoftDomain, "GroupQueryAttention"}] = GroupQueryAttention;
  table[{kMicrosoftDomain, "RotaryEmbedding"}] = RotaryEmbedding;
}

}  // namespace onnxgrad
