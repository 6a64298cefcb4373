#include "autograd/cotangents.h"

#include <functional>

#include "blocks/indexing.h"
#include "blocks/nodes.h"

namespace onnxgrad {
namespace {

// The sequence of `element(position)` for each position in `like`.
Value MapPositions(Value like, const std::function<Value(Value)>& element) {
  const Values empty =
      like.builder().Op("SequenceEmpty", {}, {{"dtype", GradientType(like).dtype}});
  const Values mapped =
      Repeat(Op("SequenceLength", {like}), empty, [&](Value at, const Values& done) {
        return Values{Op("SequenceInsert", {done[0], element(at)})};
      });
  return WithShape(mapped[0], like.type().shape);
}

}  // namespace

Type GradientType(Value primal) {
  const Type& type = primal.type();
  const bool is_own = IsFloat(type.dtype) || type.dtype == DType::kUndefined;
  return {.dtype = is_own ? type.dtype : DType::kFloat32,
          .shape = type.shape,
          .is_sequence = type.is_sequence};
}

Value ZeroGradient(Value primal) {
  if (primal.type().is_optional) return ZeroGradient(Op("OptionalGetElement", {primal}));
  if (primal.type().is_sequence) {
    return MapPositions(primal,
                        [&](Value at) { return ZeroGradient(Op("SequenceAt", {primal, at})); });
  }
  const Value zeros = Full(primal.builder(), {ShapeOf(primal)}, 0, GradientType(primal).dtype);
  return WithShape(zeros, primal.type().shape);
}

Value AddGradients(Value a, Value b) {
  if (!a.type().is_sequence) {
    const Value sum = ScatterOnto(a, b);
    return sum ? sum : a + b;
  }
  return MapPositions(
      a, [&](Value at) { return Op("SequenceAt", {a, at}) + Op("SequenceAt", {b, at}); });
}

}  // namespace onnxgrad
