#include "blocks/expansions/heads.h"

#include <algorithm>
#include <limits>

#include "base/dim.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"
#include "ir/graph.h"

namespace onnxgrad {

Value GroupedMatMul(Value x, Value shared) {
  if (Same(x.dim(1), shared.dim(1))) return MatMul(x, shared);
  const Value groups = SizeOf(shared, 1);
  const Value stacked =
      Reshape(x, {SizeOf(x, 0), groups, SizeOf(x, 1) / groups * SizeOf(x, 2), SizeOf(x, 3)});
  // A runtime spares the Transpose of keys only if nothing asks for its shape.
  const Value product = MatMul(stacked, shared);
  return Reshape(product, {ShapeOf(x, 0, 3), SizeOf(product, 3)});
}

Values FactorsOfGroupedMatMul(Value product) {
  const Node* unstack = ProducerIf(product, "Reshape");
  const Node* matmul = unstack != nullptr ? ProducerIf(unstack->inputs[0], "MatMul") : nullptr;
  const Node* stack =
      matmul != nullptr ? ProducerIf(SkipCopies(matmul->inputs[0]), "Reshape") : nullptr;
  if (stack == nullptr) return {};
  const Value x = stack->inputs[0];
  const Value stacked = matmul->inputs[0];
  const Value shared = matmul->inputs[1];
  const auto has_heads = [](Value value) { return value.has_rank() && value.rank() == 4; };
  const bool fits =
      std::ranges::all_of(Values{x, stacked, shared}, has_heads) &&
      Same(x.dim(0), stacked.dim(0)) && Same(x.dim(3), stacked.dim(3)) &&
      Same(stacked.dim(1), shared.dim(1)) && x.dim(1).constant() && shared.dim(1).constant() > 0 &&
      *x.dim(1).constant() % *shared.dim(1).constant() == 0 &&
      SameShape(product.type().shape, Shape{x.dim(0), x.dim(1), x.dim(2), shared.dim(3)});
  return fits ? Values{x, shared} : Values();
}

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
    if (interleaved)
      return Op("RotaryEmbedding", {x, cosines, sines, positions}, {{"interleaved", 1}});
    // With tables of the heads' full width, no step transposes or broadcasts along a short axis.
    const Value cosine = Unsqueeze(Gather(cosines, positions), {1});
    const Value sine = Unsqueeze(Gather(sines, positions), {1});
    const Values halves = x.builder().Op("Split", {x}, {{"axis", 3}, {"num_outputs", 2}}, 2);
    return x * Concat({cosine, cosine}, 3) +
           Concat({halves[1], halves[0]}, 3) * Concat({-sine, sine}, 3);
  };
  if (Same(cosines.dim(1) * 2, heads.dim(3))) return rotate(heads);
  const Value width = SizeOf(cosines, 1) * 2;
  return Concat({rotate(Slice(heads, 3, 0, width)), Slice(heads, 3, width, SizeOf(heads, 3))}, 3);
}

}  // namespace onnxgrad
