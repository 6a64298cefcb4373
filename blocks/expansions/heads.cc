#include "blocks/expansions/heads.h"

#include <limits>

#include "blocks/indexing.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

// MatMul in which each head of `shared` serves a group of heads of `x`, without being copied.
Value GroupedMatMul(Value x, Value shared) {
  if (Same(x.dim(1), shared.dim(1))) return MatMul(x, shared);
  const Value groups = SizeOf(shared, 1);
  const Value stacked =
      Reshape(x, {SizeOf(x, 0), groups, SizeOf(x, 1) / groups * SizeOf(x, 2), SizeOf(x, 3)});
  return Reshape(MatMul(stacked, shared), {ShapeOf(x, 0, 3), SizeOf(shared, 3)});
}

}  // namespace

Value SplitHeads(Value x, const Operand& count) {
  return Transpose(Reshape(x, {ShapeOf(x, 0, 2), count, SizeOf(x, 2) / count}), {0, 2, 1, 3});
}

Value MergeHeads(Value heads) {
  return Reshape(Transpose(heads, {0, 2, 1, 3}),
                 {SizeOf(heads, 0), SizeOf(heads, 2), SizeOf(heads, 1) * SizeOf(heads, 3)});
}

Value AttentionScores(Value queries, Value keys, double scale) {
  const Value wide = Widen(queries);
  const Value scaled =
      scale != 0 ? wide * scale : wide / Sqrt(Cast(SizeOf(queries, 3), wide.dtype()));
  return GroupedMatMul(scaled, SwapLastAxes(Widen(keys)));
}

Value MixValues(Value probabilities, Value values) {
  return Cast(MergeHeads(GroupedMatMul(probabilities, Widen(values))), values.dtype());
}

Value KeepScores(Value allowed, Value scores) {
  return Where(allowed, scores, double{std::numeric_limits<float>::lowest()});
}

Value RotateHeads(Value heads, Value cosines, Value sines, Value positions, bool interleaved) {
  positions = Expand(Cast(positions, DType::kInt64), {SizeOf(heads, 0), SizeOf(heads, 2)});
  const auto rotate = [&](Value x) {
    return Op("RotaryEmbedding", {x, cosines, sines, positions},
              {{"interleaved", interleaved ? 1 : 0}});
  };
  if (Same(cosines.dim(1) * 2, heads.dim(3))) return rotate(heads);
  const Value width = SizeOf(cosines, 1) * 2;
  return Concat({rotate(Slice(heads, 3, 0, width)), Slice(heads, 3, width, SizeOf(heads, 3))}, 3);
}

}  // namespace onnxgrad
