#include "autograd/masking.h"

#include <algorithm>

#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

bool IsConstant(Value value) { return value.constant_scalar().has_value(); }

// Elementwise, and with a derivative that depends on the values.
bool IsCurved(const Backward& n) {
  if (n.op_type() == "Div") return !IsConstant(n.x(1));
  if (n.op_type() == "Mul") return !IsConstant(n.x(0)) && !IsConstant(n.x(1));
  return IsOneOf(n.op_type(),
                 {"Abs",   "Acos",     "Acosh",    "Asin", "Asinh",      "Atan",  "Atanh",   "Celu",
                  "Cos",   "Cosh",     "Elu",      "Erf",  "Exp",        "Expm1", "Gelu",    "Log",
                  "Log1p", "Mish",     "Mod",      "Pow",  "Reciprocal", "Selu",  "Sigmoid", "Sin",
                  "Sinh",  "Softplus", "Softsign", "Sqrt", "Swish",      "Tan",   "Tanh"});
}

bool Picks(const Backward& n) {
  return IsOneOf(n.op_type(),
                 {"Clip", "Compress", "Gather", "GatherElements", "GatherND", "Max", "Min",
                  "ReduceMax", "ReduceMin", "Relu", "Slice", "Split", "TopK", "Trilu"});
}

// Whether the zeros of the output's gradient stay zeros in those of the inputs.
bool HandsOnZeros(const Backward& n) {
  return IsOneOf(n.op_type(), {"Add", "Cast", "CastLike", "Concat", "Div", "Expand", "Flatten",
                               "Identity", "Mean", "Mul", "Neg", "ReduceMean", "ReduceSum",
                               "Reshape", "Squeeze", "Sub", "Sum", "Transpose", "Unsqueeze"});
}

}  // namespace

bool HasPole(const Backward& n) {
  if (n.op_type() == "Div" || n.op_type() == "Mod") return n.needs(1);
  if (n.op_type() == "Pow") return !(n.x(1).constant_scalar() >= 1);
  return IsOneOf(n.op_type(), {"Acos", "Acosh", "Asin", "Atanh", "GlobalLpPool", "If", "Log",
                               "Log1p", "Loop", "LpPool", "Reciprocal", "ReduceLogSum", "Sqrt"});
}

void Masking::KeepZeros(const Backward& n, Grads& gradients) {
  if (!n.node().domain.empty()) return;
  const auto found = masks_.find(n.y().def());
  Mask mask = found == masks_.end() ? Mask::kNone : found->second;
  const bool is_curved = IsCurved(n);
  if (is_curved &&
      (mask == Mask::kWhere || (mask == Mask::kPick && (HasPole(n) || n.op_type() == "Div")))) {
    const Value is_zero = Equal(Widen(n.dy()), 0);
    for (Value& gradient : gradients) {
      if (gradient) gradient = Where(is_zero, 0, gradient);
    }
  }
  if (Picks(n)) {
    mask = std::max(mask, Mask::kPick);
  } else if (n.op_type() == "Where") {
    mask = Mask::kWhere;
  } else if (mask == Mask::kNone || (!is_curved && !HandsOnZeros(n))) {
    return;
  }
  for (const Value input : n.inputs()) masks_[input.def()] = std::max(masks_[input.def()], mask);
}

}  // namespace onnxgrad
