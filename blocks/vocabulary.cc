// The operators of onnxgrad/builder.h. Where the shapes show that a step does nothing, it is left
// out.

#include <algorithm>

#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "onnxgrad/builder.h"

namespace onnxgrad {
namespace {

bool HasShape(Value x, Value sizes) {
  if (!x.has_rank() || !sizes || !sizes.def()->contents) return false;
  return std::ranges::equal(x.shape(), *sizes.def()->contents, Same, {}, &Element::integer);
}

// The type of the numbers that a condition was made from, as far as it can be told.
DType ComparedType(Value condition) {
  for (const Node* node = Producer(condition); node != nullptr && !node->inputs.empty();
       node = Producer(node->inputs[0])) {
    if (node->inputs[0].dtype() != DType::kBool) return node->inputs[0].dtype();
  }
  return DType::kUndefined;
}

Value Reduce(const char* op_type, Value x, const Ints& axes, bool keep_dims) {
  return axes.empty() ? x : Op(op_type, {x, axes}, {{"keepdims", keep_dims}});
}

// For when not even the ranks are known: the axes to sum are found at run time.
Value SumLikeAnyRank(Value x, Value like) {
  const Builder builder = x.builder();
  const Value rank = ShapeOf(ShapeOf(x));
  const Value missing = rank - ShapeOf(ShapeOf(like));
  const Value aligned = Concat({Full(builder, {missing}, 1, DType::kInt64), ShapeOf(like)}, 0);
  const Value axes = Op("Compress", {Iota(rank), Equal(aligned, 1)}, {{"axis", 0}});
  return ReshapeLike(Op("ReduceSum", {x, axes}, {{"noop_with_empty_axes", 1}}), like);
}

// Sums along an axis of `x` if `like` turns out to have the size 1 there. The axis is split into a
// part to sum and a part to keep, one of which has the size 1, so the axes stay constants.
Value SumIfStretched(Value x, int64_t axis, Value size) {
  const Value summed = Where(Equal(size, 1), SizeOf(x, axis), 1);
  const Value split =
      Reshape(x, {ShapeOf(x, 0, axis), summed, size, ShapeOf(x, axis + 1, x.rank())});
  return ReduceSum(split, {axis}, /*keep_dims=*/false);
}

}  // namespace

Value operator+(const Operand& a, const Operand& b) { return Op("Add", {a, b}); }
Value operator-(const Operand& a, const Operand& b) { return Op("Sub", {a, b}); }
Value operator*(const Operand& a, const Operand& b) { return Op("Mul", {a, b}); }
Value operator/(const Operand& a, const Operand& b) { return Op("Div", {a, b}); }
Value operator-(Value x) { return Op("Neg", {x}); }
Value operator<(const Operand& a, const Operand& b) { return Op("Less", {a, b}); }
Value operator>(const Operand& a, const Operand& b) { return Op("Greater", {a, b}); }
Value operator<=(const Operand& a, const Operand& b) { return Op("LessOrEqual", {a, b}); }
Value operator>=(const Operand& a, const Operand& b) { return Op("GreaterOrEqual", {a, b}); }
Value operator&(Value a, Value b) { return Op("And", {a, b}); }
Value operator|(Value a, Value b) { return Op("Or", {a, b}); }
Value Not(Value x) { return Op("Not", {x}); }
Value Equal(const Operand& a, const Operand& b) { return Op("Equal", {a, b}); }
Value Min(const Operand& a, const Operand& b) { return Op("Min", {a, b}); }
Value Max(const Operand& a, const Operand& b) { return Op("Max", {a, b}); }
Value Pow(Value base, const Operand& exponent) { return Op("Pow", {base, exponent}); }
Value Abs(Value x) { return Op("Abs", {x}); }
Value Exp(Value x) { return Op("Exp", {x}); }
Value Log(Value x) { return Op("Log", {x}); }
Value Sigmoid(Value x) { return Op("Sigmoid", {x}); }
Value Sign(Value x) { return Op("Sign", {x}); }
Value Sqrt(Value x) { return Op("Sqrt", {x}); }
Value Tanh(Value x) { return Op("Tanh", {x}); }
Value MatMul(Value a, Value b) { return Op("MatMul", {a, b}); }

Value Where(Value condition, const Operand& if_true, const Operand& if_false) {
  const auto number_in = [](const Operand& operand) -> std::optional<double> {
    if (const auto* integer = std::get_if<int64_t>(&operand.content)) return *integer;
    const auto* real = std::get_if<double>(&operand.content);
    return real == nullptr ? std::nullopt : std::optional(*real);
  };
  if (!number_in(if_true) || !number_in(if_false) || AnyPoisoned({condition}))
    return Op("Where", {condition, if_true, if_false});
  const bool are_integers = std::holds_alternative<int64_t>(if_true.content) &&
                            std::holds_alternative<int64_t>(if_false.content);
  const DType compared = ComparedType(condition);
  const DType dtype = IsFloat(compared) ? compared : are_integers ? DType::kInt64 : DType::kFloat32;
  return Op("Where", {condition, condition.builder().Scalar(*number_in(if_true), dtype), if_false});
}

Value Cast(Value x, DType dtype) {
  return x && x.dtype() == dtype ? x : Op("Cast", {x}, {{"to", dtype}});
}

Value ReduceSum(Value x, const Ints& axes, bool keep_dims) {
  return Reduce("ReduceSum", x, axes, keep_dims);
}

Value ReduceMean(Value x, const Ints& axes, bool keep_dims) {
  return Reduce("ReduceMean", x, axes, keep_dims);
}

Value SumAll(Value x) { return Op("ReduceSum", {x}, {{"keepdims", 0}}); }
Value MeanAll(Value x) { return Op("ReduceMean", {x}, {{"keepdims", 0}}); }

Value ShapeOf(Value x) {
  const std::optional<Ints> dims = StaticDims(x.type().shape);
  return dims ? x.builder().List(*dims) : Op("Shape", {x});
}

Value ShapeOf(Value x, int64_t first_axis, int64_t end_axis) {
  if (x.has_rank() && first_axis >= 0 && end_axis >= first_axis && end_axis <= x.rank()) {
    const Shape part(x.shape().begin() + first_axis, x.shape().begin() + end_axis);
    if (const std::optional<Ints> dims = StaticDims(part)) return x.builder().List(*dims);
  }
  return Slice(ShapeOf(x), 0, first_axis, end_axis);
}

Value SizeOf(Value x, int64_t axis) {
  if (!x.has_rank()) return Gather(ShapeOf(x), x.builder().List({axis}));
  return ShapeOf(x, x.axis(axis), x.axis(axis) + 1);
}

Value Reshape(Value x, const Operands& shape) {
  const Value sizes = JoinSizes(x.builder(), shape);
  if (HasShape(x, sizes)) return x;
  // With at most one size that is not a positive constant, -1 spares the run-time shape code.
  if (sizes && sizes.def()->contents) {
    Ints constants;
    Shape known;
    for (const Element& size : *sizes.def()->contents) {
      constants.push_back(size.integer.constant().value_or(-1));
      known.push_back(size.integer.Is(-1) ? Dim() : size.integer);
    }
    if (std::ranges::count(constants, -1) <= 1 && std::ranges::count(constants, 0) == 0) {
      BakeContents(sizes);
      const Value result = Op("Reshape", {x, constants});
      return result.has_rank()
                 ? WithShape(result, BothTypes(TensorType(x.dtype(), known), result.type()).shape)
                 : result;
    }
  }
  return Op("Reshape", {x, sizes}, {{"allowzero", 1}});
}

Value Expand(Value x, const Operands& shape) {
  const Value sizes = JoinSizes(x.builder(), shape);
  return HasShape(x, sizes) ? x : Op("Expand", {x, sizes});
}

Value Transpose(Value x, const Ints& permutation) {
  const bool unchanged = x.has_rank() && permutation == AxisRange(0, x.rank());
  return unchanged ? x : Op("Transpose", {x}, {{"perm", permutation}});
}

Value Unsqueeze(Value x, const Ints& axes) { return axes.empty() ? x : Op("Unsqueeze", {x, axes}); }
Value Squeeze(Value x, const Ints& axes) { return axes.empty() ? x : Op("Squeeze", {x, axes}); }

Value Concat(const Values& parts, int64_t axis) {
  return parts.size() == 1 ? parts[0]
                           : Op("Concat", {parts.begin(), parts.end()}, {{"axis", axis}});
}

Value Slice(Value x, int64_t axis, const Operand& start, const Operand& end, int64_t step) {
  Operands inputs = {x, JoinSizes(x.builder(), {start}), JoinSizes(x.builder(), {end}), Ints{axis}};
  if (step != 1) inputs.emplace_back(Ints{step});
  const Value result = Op("Slice", inputs);
  return step > 0 && SameShape(result.type().shape, x.type().shape) ? x : result;
}

Value Gather(Value x, Value indices, int64_t axis) {
  return Op("Gather", {x, indices}, {{"axis", axis}});
}

Value FullLike(Value like, double number) {
  return WithShape(Full(like.builder(), {ShapeOf(like)}, number, like.dtype()), like.type().shape);
}

Value ZerosLike(Value like) { return FullLike(like, 0); }

Value ReshapeLike(Value x, Value like) {
  return WithShape(Reshape(x, {ShapeOf(like)}), like.type().shape);
}

Value SumLike(Value x, Value like) {
  if (!x || AnyPoisoned({x, like})) return x;
  if (like.has_rank() && like.rank() == 0) return x.has_rank() && x.rank() == 0 ? x : SumAll(x);
  if (!x.has_rank() || !like.has_rank()) return SumLikeAnyRank(x, like);
  const int64_t added = x.rank() - like.rank();
  if (added < 0) return x.builder().Fail(Text("cannot sum ", Describe(x), " to ", Describe(like)));
  Value sum = ReduceSum(x, AxisRange(0, added), /*keep_dims=*/false);
  Ints stretched;
  for (int64_t axis = 0; axis < like.rank(); ++axis) {
    if (like.dim(axis).Is(1) && !sum.dim(axis).Is(1)) stretched.push_back(axis);
  }
  sum = ReduceSum(sum, stretched);
  for (int64_t axis = 0; axis < like.rank(); ++axis) {
    if (MayBeStretched(like.dim(axis), sum.dim(axis))) {
      sum = SumIfStretched(sum, axis, SizeOf(like, axis));
    }
  }
  return ShapesDiffer(sum.type().shape, like.type().shape) ? sum
                                                           : WithShape(sum, like.type().shape);
}

}  // namespace onnxgrad
