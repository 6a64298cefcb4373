// What the fused attention operators share. "Heads" are [batch, heads, sequence, head size].

#ifndef ONNXGRAD_BLOCKS_EXPANSIONS_HEADS_H_
#define ONNXGRAD_BLOCKS_EXPANSIONS_HEADS_H_

#include "onnxgrad/builder.h"

namespace onnxgrad {

// MatMul in which each head of `shared` serves a group of heads of `x`, without being copied.
Value GroupedMatMul(Value x, Value shared);

// Those two, if the heads are fewer and `product` is the last Reshape of that form. Else none.
Values FactorsOfGroupedMatMul(Value product);

// From and to [batch, sequence, heads * head size]. `count` is a number or a list of one.
Value SplitHeads(Value x, const Operand& count);
Value MergeHeads(Value heads);

// The widened products of queries and keys, as [batch, query heads, queries, keys]. Neighbouring
// query heads share a key head if those are fewer. A `scale` of 0 means 1 / sqrt(head size).
Value AttentionScores(Value queries, Value keys, double scale);

// The values, mixed by `probabilities` (shaped like the scores) and with merged heads.
Value MixValues(Value probabilities, Value values);

// Replaces the scores that are not `allowed` by a number that softmax turns into 0. It is finite,
// so that a row of padding in which nothing is allowed gives no NaN.
Value KeepScores(Value allowed, Value scores);

// Rotates as many leading features as the caches cover. `positions` broadcasts to
// [batch, sequence].
Value RotateHeads(Value heads, Value cosines, Value sines, Value positions, bool interleaved);

// com.microsoft.GroupQueryAttention.
Values GroupQueryAttention(const NodeView& n);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_EXPANSIONS_HEADS_H_
