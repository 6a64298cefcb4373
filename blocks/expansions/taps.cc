#include "blocks/expansions/taps.h"

#include "blocks/indexing.h"

namespace onnxgrad {

Value ExtentOf(Value x, int64_t axis, DType dtype) {
  return Cast(AsScalar(SizeOf(x, axis)), dtype);
}

Value Confine(Value x, const Operand& low, const Operand& high) {
  return Where(x > low, Where(x < high, x, high), low);
}

Taps LinearTaps(Value coordinate) {
  const Value column = Unsqueeze(coordinate, {-1});
  const Value low = Op("Floor", {column});
  const Value fraction = column - low;
  return {Concat({low, low + 1}, -1), Concat({1 - fraction, fraction}, -1)};
}

Taps CombineTaps(const Taps& outer, const Taps& inner, Value inner_size) {
  const auto merge = [](Value pairs) {
    return Reshape(pairs,
                   {ShapeOf(pairs, 0, pairs.rank() - 2), SizeOf(pairs, -2) * SizeOf(pairs, -1)});
  };
  const Value index =
      merge(Unsqueeze(outer.index * inner_size, {-1}) + Unsqueeze(inner.index, {-2}));
  if (!outer.weight) return {index, inner.weight};
  return {index, merge(Unsqueeze(outer.weight, {-1}) * Unsqueeze(inner.weight, {-2}))};
}

Value ReadTaps(Value images, const Taps& taps) {
  Value pixel_count = SizeOf(images, 0);
  for (int64_t axis = 2; axis < images.rank(); ++axis) {
    pixel_count = pixel_count * SizeOf(images, axis);
  }
  const Value pixels =
      Reshape(MoveAxis(images, 1, images.rank() - 1), {pixel_count, SizeOf(images, 1)});
  const Value read = Gather(pixels, taps.index);
  return taps.weight ? read * Unsqueeze(taps.weight, {-1}) : read;
}

}  // namespace onnxgrad
