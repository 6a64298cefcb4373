// Shapes of elementwise operators, products, reductions and normalizations.

#include <algorithm>
#include <map>

#include "base/dim.h"
#include "base/dtype.h"
#include "shape/einsum.h"
#include "shape/rules.h"

namespace onnxgrad {
namespace {

void Unchanged(Inference& n) { n.out().shape = n.x().type().shape; }

void Elementwise(Inference& n) {
  n.out().shape = n.Broadcast(n.inputs());
  if (n.out().dtype == DType::kUndefined) n.out().dtype = n.x(1).dtype();
}

void Predicate(Inference& n) { n.out() = TensorType(DType::kBool, n.Broadcast(n.inputs())); }

void AlongAnAxis(Inference& n) {
  if (n.HasRanks(1)) n.Axes({n.Int("axis", -1)}, n.x().rank());
  Unchanged(n);
}

void MatMulShape(Inference& n) {
  if (n.out().dtype == DType::kUndefined) n.out().dtype = n.x(1).dtype();
  if (!n.HasRanks(2, 1)) return;
  const Value a = n.x(0);
  const Value b = n.x(1);
  n.Match({a, -1}, {b, b.rank() == 1 ? 0 : -2});
  std::optional<Shape>& shape = n.out().shape = n.Broadcast({a, b}, 2);
  if (shape && a.rank() > 1) shape->push_back(a.dim(-2));
  if (shape && b.rank() > 1) shape->push_back(b.dim(-1));
}

void GemmShape(Inference& n) {
  if (!n.HasRanks(2, 1)) return;
  if (n.x(1).rank() != 2) return n.Fail(Text(Describe(n.x(1)), " must be a matrix"));
  const bool transposed_a = n.Int("transA") != 0 && n.x().rank() > 1;
  const bool transposed_b = n.Int("transB") != 0;
  n.Match({n.x(0), transposed_a ? -2 : -1}, {n.x(1), transposed_b ? 1 : 0});
  Shape& shape = n.out().shape.emplace(n.x().shape());
  if (transposed_a) shape[shape.size() - 2] = shape.back();
  shape.back() = n.x(1).dim(transposed_b ? 0 : 1);
  n.RequireBroadcastsTo(n.x(2), shape);
}

void EinsumShape(Inference& n) {
  if (!n.HasRanks(n.inputs().size())) return;
  const std::optional<EinsumEquation> equation = ParseEinsum(n);
  if (!equation) return;
  std::map<char, Place> sources;
  std::map<char, Dim> sizes;
  for (size_t i = 0; i < n.inputs().size(); ++i) {
    for (int64_t axis = 0; axis < n.x(i).rank(); ++axis) {
      const char letter = equation->inputs[i][axis];
      const Place place = {n.x(i), axis};
      Dim& size = sizes.try_emplace(letter, 1).first->second;
      if (Differ(n.x(i).dim(axis), 1))
        n.Match(sources.try_emplace(letter, place).first->second, place);
      size = BroadcastDim(size, n.x(i).dim(axis));
    }
  }
  Shape& shape = n.out().shape.emplace();
  for (const char letter : equation->output) shape.push_back(sizes[letter]);
}

void SetReduced(Inference& n, const Ints& axes) {
  Shape& shape = n.out().shape.emplace();
  for (int64_t axis = 0; axis < n.x().rank(); ++axis) {
    if (!axes.empty() && std::ranges::count(axes, axis) == 0) {
      shape.push_back(n.x().dim(axis));
    } else if (n.Int("keepdims", 1) != 0) {
      shape.emplace_back(1);
    }
  }
}

void ReduceShape(Inference& n) {
  const bool keep_dims = n.Int("keepdims", 1) != 0;
  const std::optional<Shape> listed = n.x(1) ? n.Elements(1) : Shape();
  const bool none_listed = listed && listed->empty();
  if (none_listed && n.Int("noop_with_empty_axes") != 0) return Unchanged(n);
  if (none_listed && !keep_dims) n.out().shape.emplace();
  if (!n.HasRanks(1)) return;
  if (const std::optional<Ints> axes = StaticDims(listed)) {
    SetReduced(n, n.Axes(*axes, n.x().rank()));
  } else if (keep_dims) {
    n.out().shape.emplace(n.x().rank());
  } else if (listed && std::ssize(*listed) <= n.x().rank()) {
    n.out().shape.emplace(n.x().rank() - listed->size());
  }
}

void ArgExtremeShape(Inference& n) {
  n.out().dtype = DType::kInt64;
  if (n.HasRanks(1)) SetReduced(n, n.Axes({n.Int("axis")}, n.x().rank()));
}

void LayerNormShape(Inference& n) {
  AlongAnAxis(n);
  if (n.op_type() == "RMSNormalization") n.out().dtype = n.x(1).dtype();
  for (size_t i = 1; i < n.types().size(); ++i) {
    n.out(i).dtype = static_cast<DType>(n.Int("stash_type", 1));
  }
  if (!n.HasRanks(1)) return;
  n.RequireBroadcastsTo(n.x(1), n.x().shape());
  n.RequireBroadcastsTo(n.x(2), n.x().shape());
  Shape statistics = n.x().shape();
  std::fill(statistics.begin() + n.x().axis(n.Int("axis", -1)), statistics.end(), 1);
  for (size_t i = 1; i < n.types().size(); ++i) n.out(i).shape = statistics;
}

void ChannelNormShape(Inference& n) {
  Unchanged(n);
  for (size_t i = 1; i < n.types().size(); ++i) n.out(i) = n.x(3).type();
  if (n.types().size() != (n.Int("training_mode") != 0 ? 3 : 1)) {
    n.Fail("it must have three outputs in training mode, and one otherwise");
  }
  if (!n.HasRanks(n.inputs().size(), 1) || n.x().rank() < 2) return;
  for (size_t i = 1; i < n.inputs().size(); ++i) {
    if (n.x(i).rank() != 1) n.Fail(Text(Describe(n.x(i)), " must have one axis"));
    n.Match({n.x(), 1}, {n.x(i), 0});
  }
}

// ONNX's inference takes a length that is given at run time for the input's.
void DftShape(Inference& n) {
  InferWithOnnx(n);
  if (n.failed() || !n.out().shape || !n.x(1) || n.x(1).constant_ints()) return;
  const std::optional<Ints> axis = n.x(2) ? n.x(2).constant_ints() : Ints{-2};
  if (!axis || axis->size() != 1) return;
  for (const int64_t index : n.Axes(*axis, std::ssize(*n.out().shape)))
    (*n.out().shape)[index] = {};
}

// ONNX's inference computes with a symbolic size as if it were 0.
void AttentionShape(Inference& n) {
  InferWithOnnx(n);
  if (n.failed() || !n.HasRanks(3, 3)) return;
  const bool merged = n.x().rank() == 3;
  const Dim batch = n.x().dim(0);
  const Dim queries = n.x().dim(merged ? 1 : 2);
  const Dim keys = n.x(1).dim(merged ? 1 : 2) + (n.x(4) ? n.x(4).dim(2) : 0);
  const Dim heads = merged ? n.Int("q_num_heads") : n.x().dim(1);
  const Dim groups = merged ? n.Int("kv_num_heads") : n.x(1).dim(1);
  const auto head_size = [&](Value x) { return merged ? FloorDiv(x.dim(2), groups) : x.dim(3); };
  const Shape shapes[] = {merged ? Shape{batch, queries, heads * head_size(n.x(2))}
                                 : Shape{batch, heads, queries, head_size(n.x(2))},
                          {batch, groups, keys, head_size(n.x(1))},
                          {batch, groups, keys, head_size(n.x(2))},
                          {batch, heads, queries, keys}};
  for (size_t i = 0; i < std::min(n.types().size(), std::size(shapes)); ++i)
    n.out(i).shape = shapes[i];
}

void CastShape(Inference& n) {
  const int64_t to = n.Int("to");
  const auto dtype = static_cast<DType>(to);
  if (static_cast<int64_t>(dtype) != to || (BitWidth(dtype) == 0 && dtype != DType::kString)) {
    return n.Fail(Text("the element type ", to, " is unknown"));
  }
  n.out() = TensorType(dtype, n.x().type().shape);
}

}  // namespace

void AddMathShapes(ShapeRules& rules) {
  for (const char* op : {"Abs",   "Ceil",    "Clip", "Cos", "CumSum", "Erf",        "Exp",
                         "Floor", "Gelu",    "Log",  "Neg", "Not",    "Reciprocal", "Relu",
                         "Round", "Sigmoid", "Sign", "Sin", "Sqrt",   "Tanh"}) {
    rules[op] = Unchanged;
  }
  for (const char* op : {"Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Sum", "Mean", "BitShift",
                         "BitwiseAnd", "BitwiseOr", "BitwiseXor"}) {
    rules[op] = Elementwise;
  }
  for (const char* op : {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or",
                         "Xor", "IsNaN", "IsInf"}) {
    rules[op] = Predicate;
  }
  for (const char* op :
       {"L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"}) {
    rules[Text("Reduce", op)] = ReduceShape;
  }
  rules["Pow"] = [](Inference& n) { n.out().shape = n.Broadcast(n.inputs()); };
  rules["PRelu"] = [](Inference& n) {
    Unchanged(n);
    if (n.HasRanks(1)) n.RequireBroadcastsTo(n.x(1), n.x().shape());
  };
  rules["Where"] = [](Inference& n) {
    n.out() = TensorType(n.x(1).dtype(), n.Broadcast(n.inputs()));
  };
  rules["Dropout"] = [](Inference& n) {
    Unchanged(n);
    if (n.types().size() > 1) n.out(1) = TensorType(DType::kBool, n.out().shape);
  };
  rules["Identity"] = [](Inference& n) { n.out() = n.x().type(); };
  rules["Cast"] = CastShape;
  rules["CastLike"] = [](Inference& n) {
    n.out() = TensorType(n.x(1).dtype(), n.x().type().shape);
  };
  rules["Softmax"] = rules["LogSoftmax"] = rules["Hardmax"] = AlongAnAxis;
  rules["MatMul"] = MatMulShape;
  rules["MatMulInteger"] = [](Inference& n) {
    MatMulShape(n);
    n.out().dtype = DType::kInt32;
  };
  rules["Gemm"] = GemmShape;
  rules["Einsum"] = EinsumShape;
  rules["DFT"] = DftShape;
  rules["Attention"] = AttentionShape;
  rules["ArgMax"] = rules["ArgMin"] = ArgExtremeShape;
  rules["LayerNormalization"] = rules["RMSNormalization"] = LayerNormShape;
  rules["BatchNormalization"] = rules["InstanceNormalization"] = ChannelNormShape;
}

}  // namespace onnxgrad
