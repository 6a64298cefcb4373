// Operators that rearrange, repeat, cut or pad.

#include <algorithm>

#include "autograd/rules.h"
#include "base/limits.h"
#include "blocks/indexing.h"

namespace onnxgrad {
namespace {

// The same operator with another first input.
Value Applied(const Backward& n, Value first) {
  Operands inputs(n.inputs().begin(), n.inputs().end());
  inputs[0] = first;
  return Op(n.op_type(), inputs, n.attributes());
}

// For an operator that only copies elements: run on the elements' positions, it tells where each
// element of the output came from.
Grads ByPositions(Backward& n) {
  return {ScatterAddFlat(n.x(), Applied(n, FlatPositions(n.x())), n.dy())};
}

Grads Reshaped(Backward& n) { return {ReshapeLike(n.dy(), n.x())}; }

Grads TransposeRule(Backward& n) {
  if (!n.has("perm")) return {Op("Transpose", {n.dy()})};
  const Ints forward = n.IntList("perm");
  Ints inverse = AxisRange(0, std::ssize(forward));
  std::ranges::sort(inverse, {}, [&](int64_t axis) { return forward[axis]; });
  return {Transpose(n.dy(), inverse)};
}

Grads ConcatRule(Backward& n) {
  Operands sizes;
  for (const Value part : n.inputs()) sizes.emplace_back(SizeOf(part, n.Int("axis")));
  return n.builder().Op("Split", {n.dy(), JoinSizes(n.builder(), sizes)}, n.attributes(),
                        sizes.size());
}

Grads SplitRule(Backward& n) {
  Values parts;
  for (size_t i = 0; i < n.outputs().size(); ++i) parts.push_back(n.dy(i));
  return {Concat(parts, n.Int("axis"))};
}

Grads TileRule(Backward& n) {
  Operands sizes;
  Ints copies;
  for (int64_t axis = 0; axis < n.x().rank(); ++axis) {
    const Value count = Slice(n.x(1), 0, axis, axis + 1);
    if (count.constant_scalar() != 1) {
      copies.push_back(std::ssize(sizes));
      sizes.emplace_back(count);
    }
    sizes.emplace_back(SizeOf(n.x(), axis));
  }
  return {ReduceSum(Reshape(n.dy(), sizes), copies, /*keep_dims=*/false)};
}

Grads SliceRule(Backward& n) {
  const std::optional<int64_t> count = n.x(1).dim(0).constant();
  const std::optional<Ints> axes =
      n.x(3) ? n.x(3).constant_ints() : AxisRange(0, std::min(count.value_or(0), kMaxRank));
  if (!count || !axes || !n.x().has_rank() ||
      (n.x(4) && n.x(4).constant_ints() != Ints(axes->size(), 1))) {
    return ByPositions(n);
  }
  const int64_t rank = n.x().rank();
  Operands pads(2 * rank, 0);
  for (int64_t i = 0; i < std::ssize(*axes); ++i) {
    const int64_t axis = n.x().axis((*axes)[i]);
    const Value size = SizeOf(n.x(), axis);
    const Value start = Cast(Slice(n.x(1), 0, i, i + 1), DType::kInt64);
    const Value before = Where(start < 0, Max(start + size, 0), Min(start, size));
    pads[axis] = before;
    pads[rank + axis] = size - before - SizeOf(n.y(), axis);
  }
  return {Op("Pad", {n.dy(), JoinSizes(n.builder(), pads)})};
}

Grads PadRule(Backward& n) {
  const Value count = ElementCountOf(n.x());
  if (n.String("mode", "constant") == "constant" && !n.needs(2) && !n.x(3) && n.x().has_rank()) {
    const int64_t rank = n.x().rank();
    const Value pads = Reshape(n.x(1), {2 * rank});
    return {PadOrCrop(n.dy(), 0, -Slice(pads, 0, 0, rank), -Slice(pads, 0, rank, 2 * rank))};
  }
  // The constant takes the position after the last element.
  const Value positions =
      Op("Pad", {FlatPositions(n.x()), n.x(1), AsScalar(count), n.x(3)}, n.attributes());
  const Value sums = ScatterAdd(count + 1, Flat(positions), Flat(n.dy()), 0);
  return {ReshapeLike(Slice(sums, 0, 0, count), n.x()), Value(),
          n.x(2) ? ReshapeLike(Gather(sums, count), n.x(2)) : Value()};
}

Grads RangeRule(Backward& n) {
  const Value steps = Cast(Iota(SizeOf(n.y(), 0)), n.dy().dtype());
  return {ReshapeLike(SumAll(n.dy()), n.x(0)), Value(),
          ReshapeLike(SumAll(n.dy() * steps), n.x(2))};
}

}  // namespace

void AddLayoutRules(Rules& rules) {
  using B = Backward&;
  const auto on_first = [&rules](const char* op, GradientRule rule) {
    rules.Add(op, std::move(rule)).AnyRank().Only({0});
  };
  on_first("Reshape", Reshaped);
  on_first("Flatten", Reshaped);
  on_first("Squeeze", Reshaped);
  on_first("Unsqueeze", [](B n) { return Grads{Op("Squeeze", {n.dy(), Flat(n.x(1))})}; });
  on_first("Expand", [](B n) { return Grads{SumLike(n.dy(), n.x())}; });
  on_first("Transpose", TransposeRule);
  on_first("Split", SplitRule);
  on_first("Slice", SliceRule);
  on_first("Compress", ByPositions);
  on_first("GatherND", ByPositions);
  on_first("Trilu", [](B n) { return Grads{Applied(n, n.dy())}; });
  on_first("ReverseSequence", [](B n) { return Grads{Applied(n, n.dy())}; });
  rules.Add("Concat", ConcatRule).AnyRank();
  rules.Add("Tile", TileRule).Only({0});
  rules.Add("Pad", PadRule).AnyRank().Only({0, 2});
  rules.Add("Range", RangeRule).AnyRank().Only({0, 2});
}

}  // namespace onnxgrad
