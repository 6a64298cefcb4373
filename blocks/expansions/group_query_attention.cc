// com.microsoft.GroupQueryAttention, whose sequences each have their own length in a shared cache.

#include <limits>
#include <string>

#include "base/dtype.h"
#include "blocks/expansions/heads.h"
#include "blocks/expansions/node_check.h"
#include "blocks/indexing.h"

namespace onnxgrad {
namespace {

constexpr size_t kKey = 1;
constexpr size_t kValue = 2;
constexpr size_t kPastKey = 3;
constexpr size_t kPastValue = 4;
constexpr size_t kLastPositions = 5;
constexpr size_t kTotalLength = 6;
constexpr size_t kCosines = 7;
constexpr size_t kSines = 8;
constexpr size_t kPositions = 9;
constexpr size_t kAttentionBias = 10;
constexpr size_t kSink = 11;
constexpr size_t kQueryNorm = 14;
constexpr size_t kKeyNorm = 15;

void CheckNode(const NodeView& n, NodeCheck& check) {
  check
      .Inputs(1, {{"query", {3}},
                  {"key", {3}},
                  {"value", {3}},
                  {"past_key", {4}},
                  {"past_value", {4}},
                  {"seqlens_k", {}},
                  {"total_sequence_length", {}},
                  {"cos_cache", {2}},
                  {"sin_cache", {2}},
                  {"position_ids", {2}},
                  {"attention_bias", {4}},
                  {"head_sink", {1}},
                  {"k_scale", {}},
                  {"v_scale", {}},
                  {"q_norm_weight", {1}},
                  {"k_norm_weight", {1}}})
      .OnlyAttributes({"num_heads", "kv_num_heads", "scale", "causal", "local_window_size",
                       "softcap", "smooth_softmax", "do_rotary", "rotary_interleaved",
                       "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon", "qk_output",
                       "sliding_window_cache", "k_quant_type", "v_quant_type",
                       "kv_cache_bit_width"})
      .That(n.Int("sliding_window_cache") == 0 || !n.x(kPastKey),
            "its sliding_window_cache is not supported. To train without one, give `--no-cache`")
      .OneOf("k_quant_type", {"NONE"})
      .OneOf("v_quant_type", {"NONE"})
      .Positive("num_heads")
      .Positive("kv_num_heads")
      .That(!n.x(kSink + 1) && !n.x(kSink + 2), "a quantized cache is not supported")
      .That(!n.y(3), "its output output_qk is not supported")
      .That(n.x(kLastPositions) && n.x(kTotalLength),
            "it needs the inputs seqlens_k and total_sequence_length")
      .That(!n.x(kKey) == !n.x(kValue) && !n.x(kPastKey) == !n.x(kPastValue) &&
                !n.x(kQueryNorm) == !n.x(kKeyNorm),
            "key and value, their pasts, and the two norm weights must each be given as a pair")
      .That(n.Int("do_rotary") != 1 || (n.x(kCosines) && n.x(kSines)),
            "do_rotary needs the inputs cos_cache and sin_cache");
  if (n.Int("local_window_size", -1) != -1) {
    check.That(n.Int("local_window_size") > 0 && n.Int("causal", 1) != 0,
               "its local_window_size must be -1, or positive with causal attention");
  }
  if (check.failed()) return;
  const int64_t heads = n.Int("num_heads");
  const int64_t shared = n.Int("kv_num_heads");
  const bool is_borrowed = n.x(kPastKey) && n.x(kKey).dim(1).Is(0);
  check.That(heads % shared == 0, "its kv_num_heads must divide num_heads")
      .That(MayDivide(n.x(kKey) ? heads : heads + 2 * shared, n.x().dim(2)) &&
                MayDivide(shared, n.x(kKey).dim(2)) && MayDivide(shared, n.x(kValue).dim(2)),
            "its numbers of heads must divide the hidden sizes")
      .HasShape(n.x(kKey), {n.x().dim(0), is_borrowed ? 0 : n.x().dim(1), Dim()})
      .HasShape(n.x(kSink), {heads});
}

// A layer that borrows the whole cache of an earlier one gets no new keys and values. The result
// holds one bool, or is empty if that cannot be.
Value IsBorrowing(const NodeView& n) {
  if (!n.x(kKey) || !n.x(kPastKey) || Same(n.x(kKey).dim(1), n.x().dim(1))) return {};
  return Equal(SizeOf(n.x(kKey), 1), 0);
}

// The new keys or values. In a borrowing layer, they are zeros that land behind the cache's end.
Value NewRows(const NodeView& n, size_t input) {
  const Value rows = n.x(input);
  const Value is_borrowing = IsBorrowing(n);
  if (!is_borrowing) return rows;
  const Value count = Where(is_borrowing, SizeOf(n.x(), 1), SizeOf(rows, 1));
  return Reshape(FitAxis(rows, n.builder().List({1}), count),
                 {ShapeOf(n.x(), 0, 2), SizeOf(rows, 2)});
}

// Queries, keys and values, as heads, normalized if the node has weights for that.
Values ReadHeads(const NodeView& n) {
  const int64_t count = n.Int("num_heads");
  const int64_t shared = n.Int("kv_num_heads");
  Values heads =
      n.x(kKey) ? Values{SplitHeads(n.x(), count), SplitHeads(NewRows(n, kKey), shared),
                         SplitHeads(NewRows(n, kValue), shared)}
                : n.builder().Op(
                      "Split", {SplitHeads(n.x(), count + 2 * shared), Ints{count, shared, shared}},
                      {{"axis", 1}}, 3);
  if (n.x(kQueryNorm)) {
    const auto normalize = [&n](Value x, Value weight, const std::string& epsilon) {
      return Op("RMSNormalization", {x, weight},
                {{"epsilon", n.Float(epsilon, n.Float("qk_norm_epsilon", 1e-6))}});
    };
    heads[0] = normalize(heads[0], n.x(kQueryNorm), "q_norm_epsilon");
    heads[1] = normalize(heads[1], n.x(kKeyNorm), "k_norm_epsilon");
  }
  return heads;
}

// The cache after this step: for each sequence, its `cached` old rows, the new rows, then zeros.
Value Append(Value past, Value fresh, Value cached, Value total_length) {
  const Value old_rows = SizeOf(past, 2);
  const Value new_rows = SizeOf(fresh, 2);
  const Value leading = ShapeOf(fresh, 0, 2);
  const Value width = SizeOf(fresh, 3);
  const Value zeros = Full(past.builder(), {leading, 1, width}, 0, fresh.dtype());
  const Value rows = old_rows + new_rows + 1;
  const Value place = Iota(Max(old_rows, total_length));
  const Value source = Where(place < cached, place, Min(place - cached, new_rows) + old_rows);
  const Value head_count = SizeOf(fresh, 0) * SizeOf(fresh, 1);
  const Value head_starts = Reshape(Iota(head_count) * rows, {leading, 1});
  return Gather(Reshape(Concat({past, fresh, zeros}, 2), {head_count * rows, width}),
                head_starts + Unsqueeze(source, {1}));
}

// A sink is one more score per row, which takes its share of the probability and has no value.
Value SoftmaxWithSink(const NodeView& n, Value scores) {
  if (!n.x(kSink) && n.Int("smooth_softmax") != 1) return Op("Softmax", {scores});
  const Value sink = n.x(kSink) ? AlongAxis(Cast(n.x(kSink), scores.dtype()), 1, 4)
                                : n.builder().Scalar(0, scores.dtype());
  const Value all = Concat({scores, Expand(sink, {ShapeOf(scores, 0, 3), 1})}, 3);
  return Slice(Op("Softmax", {all}), 3, 0, SizeOf(scores, 3));
}

// onnxruntime's kernel for plain float32 attention lets the window slide on over the padding. In
// all other cases, a padded token has the window of the last real one.
bool WindowSlidesOverPadding(const NodeView& n) {
  return BitWidth(n.x().dtype()) > 16 && n.Float("softcap") == 0 && !n.x(kSink) &&
         n.Int("smooth_softmax") != 1;
}

// `places` is each query's place in its sequence, and `lengths` is [batch, 1].
Value Probabilities(const NodeView& n, Value scores, Value places, Value lengths) {
  if (const double cap = n.Float("softcap"); cap > 0) scores = Tanh(scores / cap) * cap;
  const Value key_count = SizeOf(scores, 3);
  if (const Value bias = n.x(kAttentionBias)) {
    // The cache may have room for more keys than the bias covers.
    scores = scores + PadOrCrop(Cast(bias, scores.dtype()), 3, n.builder().List({0}),
                                key_count - SizeOf(bias, 3));
  }
  const Value keys = Iota(key_count);
  const Value queries = Unsqueeze(places, {1, 3});
  const Value ends = Unsqueeze(lengths, {2, 3});
  // The mask is added, since selecting from the scores is several times slower.
  const auto softmax_without = [&](Value hidden) {
    const double lowest = std::numeric_limits<float>::lowest();
    return SoftmaxWithSink(n, scores + Indicator(hidden, scores.dtype()) * lowest);
  };
  const Value is_late = keys > (n.Int("causal", 1) != 0 ? Min(queries, ends - 1) : ends - 1);
  const int64_t window = n.Int("local_window_size", -1);
  if (window <= 0) return softmax_without(is_late);
  const Value first =
      (WindowSlidesOverPadding(n) ? queries : Min(queries, ends - 1)) - (window - 1);
  // A token whose window has passed the last real key attends to nothing.
  return softmax_without(is_late | (keys < first)) * Indicator(first < ends, scores.dtype());
}

}  // namespace

Values GroupQueryAttention(const NodeView& n) {
  NodeCheck check(n);
  CheckNode(n, check);
  if (check.failed()) return check.Refusal();
  const Values heads = ReadHeads(n);
  Value queries = heads[0];
  Value keys = heads[1];
  Value values = heads[2];

  // A first prompt may be padded on the right. Later, all new tokens count.
  const Value new_count = SizeOf(n.x(), 1);
  const Value total_length = Reshape(Cast(n.x(kTotalLength), DType::kInt64), {1});
  const Value is_first_prompt = Equal(total_length, new_count);
  const Value lengths =
      Reshape(Cast(n.x(kLastPositions), DType::kInt64), {SizeOf(n.x(), 0), 1}) + 1;
  const Value cached = Where(is_first_prompt, 0, lengths - new_count);
  const Value places = cached + Iota(new_count);

  if (n.Int("do_rotary") == 1) {
    Value positions = places;
    if (const Value given = n.x(kPositions)) {
      // Of a first prompt's positions, only the very first is read.
      positions = Where(is_first_prompt, Slice(Flat(given), 0, 0, 1) + places, given);
    }
    const bool interleaved = n.Int("rotary_interleaved") == 1;
    queries = RotateHeads(queries, n.x(kCosines), n.x(kSines), positions, interleaved);
    keys = RotateHeads(keys, n.x(kCosines), n.x(kSines), positions, interleaved);
  }
  if (n.x(kPastKey)) {
    const Value is_borrowing = IsBorrowing(n);
    const Value kept = is_borrowing ? Where(is_borrowing, lengths, cached) : cached;
    keys = Append(n.x(kPastKey), keys, kept, total_length);
    values = Append(n.x(kPastValue), values, kept, total_length);
  }
  const Value scores = AttentionScores(queries, keys, n.Float("scale"));
  return {MixValues(Probabilities(n, scores, places, lengths), values), keys, values};
}

}  // namespace onnxgrad
