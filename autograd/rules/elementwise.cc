// Arithmetic and elementary functions. At ties and singular points these follow PyTorch.

#include <numbers>

#include "autograd/rules.h"
#include "autograd/sweep.h"
#include "blocks/kernels.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

// A root is infinitely steep at 0. Exporters spell norms, distances and deviations as roots of sums
// of squares, and PyTorch gives those the gradient 0 there. The infinity would only turn into NaN.
Value FlatAtZero(Value radicand, Value gradient) {
  return Where(Equal(Widen(radicand), 0), 0, gradient);
}

// The y of Where(x == 0, x, x * Log(y)), which is how xlogy is exported. Else empty.
Value ArgumentOfXLogY(const Backward& n) {
  const Node* test = ProducerIf(n.x(0), "Equal");
  if (test == nullptr || test->inputs[1].constant_scalar() != 0) return {};
  const Node* nan_guard = ProducerIf(n.x(2), "Where");
  const Node* product = ProducerIf(nan_guard != nullptr ? nan_guard->inputs[2] : n.x(2), "Mul");
  if (product == nullptr || !Identical(test->inputs[0], n.x(1)) ||
      !Identical(product->inputs[0], n.x(1)))
    return {};
  const Node* logarithm = ProducerIf(product->inputs[1], "Log");
  return logarithm != nullptr ? logarithm->inputs[0] : Value();
}

// Selected, not multiplied, so that an infinite gradient does not turn into NaN.
Grads WhereRule(Backward& n) {
  // There the first branch only guards against 0 * infinity; the slope is that of the product.
  if (const Value y = ArgumentOfXLogY(n))
    return {{}, ZerosLike(n.y()), Where(n.x() & (y <= 0), 0, n.dy())};
  return {{}, Where(n.x(), n.dy(), 0), Where(n.x(), 0, n.dy())};
}

Grads PowRule(Backward& n) {
  const Value x = n.x(0);
  const Value exponent = Cast(n.x(1), x.dtype());
  Grads grads(2);
  if (const std::optional<double> power = n.x(1).constant_scalar()) {
    const Value lowered = *power == 2 ? x : Pow(x, *power - 1);
    grads[0] = *power == 0 ? ZerosLike(n.y()) : n.dy() * (lowered * *power);
    if (*power > 0 && *power < 1) grads[0] = FlatAtZero(x, grads[0]);
  } else if (n.needs(0)) {
    const Value is_root_of_zero = Equal(x, 0) & (exponent > 0) & (exponent < 1);
    grads[0] =
        Where(Equal(exponent, 0) | is_root_of_zero, 0, n.dy() * (exponent * Pow(x, exponent - 1)));
  }
  if (n.needs(1)) grads[1] = n.dy() * Where(Equal(x, 0) & (exponent >= 0), 0, n.y() * Log(x));
  return grads;
}

// The inputs and then the output of a node that picks one of its inputs' elements, such that the
// two compare equal. A runtime that computes 16-bit types in float32 may round only one of the two.
Values Comparable(const Backward& n) {
  Values values;
  for (const Value x : n.inputs()) values.push_back(x ? Widen(x) : x);
  const bool is_wide = Identical(values[0], n.x());
  values.push_back(is_wide ? n.y() : Op(n.op_type(), {values.begin(), values.end()}));
  return values;
}

// Inputs that tie share the gradient equally.
Grads ExtremeRule(Backward& n) {
  Values inputs = Comparable(n);
  const Value y = inputs.back();
  inputs.pop_back();
  const auto loses = [&](Value x) { return n.op_type() == "Max" ? x < y : x > y; };
  Value winners;
  for (const Value x : inputs) {
    const Value wins = Where(loses(x), n.builder().Scalar(0, n.dy().dtype()), 1);
    winners = winners ? winners + wins : wins;
  }
  Grads grads;
  for (const Value x : inputs) grads.push_back(Where(loses(x), 0, n.dy() / winners));
  return grads;
}

// At a bound, the gradient goes to x. Where the bounds cross, the upper one wins.
Grads ClipRule(Backward& n) {
  if (!n.needs(1) && !n.needs(2)) {
    const Values values = Comparable(n);
    return {GradientWhere(n, Equal(values.front(), values.back()))};
  }
  const Value x = n.x(0);
  const Value low = n.x(1);
  const Value high = n.x(2);
  Grads grads = {n.dy(), Value(), Value()};
  if (high) {
    const Value capped = (low ? Max(x, low) : x) > high;
    grads = {Where(capped, 0, n.dy()), Value(), Where(capped, n.dy(), 0)};
  }
  if (low) {
    grads[1] = Where(x < low, grads[0], 0);
    grads[0] = Where(x < low, 0, grads[0]);
  }
  return grads;
}

}  // namespace

void AddElementwiseRules(Rules& rules) {
  using B = Backward&;
  const auto binary = [&rules](const char* op, GradientRule rule) -> Rule& {
    return rules.Add(op, std::move(rule)).Broadcasts();
  };
  binary("Add", [](B n) { return Grads{n.dy(), n.dy()}; });
  binary("Sub", [](B n) { return Grads{n.dy(), -n.dy()}; });
  binary("Mul", [](B n) { return Grads{n.dy() * n.x(1), n.dy() * n.x(0)}; });
  binary("Div", [](B n) { return Grads{n.dy() / n.x(1), -n.dy() * (n.y() / n.x(1))}; });
  binary("Mod",
         [](B n) { return Grads{n.dy(), n.dy() * Op("Round", {(n.y() - n.x(0)) / n.x(1)})}; });
  binary("Sum", [](B n) { return Grads(n.inputs().size(), n.dy()); });
  binary("Mean", [](B n) { return Grads(n.inputs().size(), n.dy() / n.inputs().size()); });
  binary("Pow", PowRule);
  binary("Min", ExtremeRule);
  binary("Max", ExtremeRule);
  binary("Clip", ClipRule);
  binary("Where", WhereRule);

  const auto unary = [&rules](const char* op, Value (*gradient)(B)) {
    rules.Add(op, [gradient](B n) { return Grads{gradient(n)}; }).AnyRank().Only({0});
  };
  unary("Identity", [](B n) { return n.dy(); });
  unary("Cast", [](B n) { return n.dy(); });
  unary("CastLike", [](B n) { return n.dy(); });
  unary("Neg", [](B n) { return -n.dy(); });
  unary("Abs", [](B n) { return n.dy() * Sign(n.x()); });
  unary("Reciprocal", [](B n) { return -n.dy() * (n.y() * n.y()); });
  unary("Sqrt", [](B n) { return FlatAtZero(n.x(), n.dy() / (2 * n.y())); });
  unary("Exp", [](B n) { return n.dy() * n.y(); });
  unary("Expm1", [](B n) { return n.dy() * (n.y() + 1); });
  unary("Log", [](B n) { return n.dy() / n.x(); });
  unary("Log1p", [](B n) { return n.dy() / (n.x() + 1); });
  unary("Erf",
        [](B n) { return n.dy() * (Exp(-(n.x() * n.x())) * (2 * std::numbers::inv_sqrtpi)); });
  unary("Sin", [](B n) { return n.dy() * Op("Cos", {n.x()}); });
  unary("Cos", [](B n) { return -n.dy() * Op("Sin", {n.x()}); });
  unary("Tan", [](B n) { return n.dy() * (1 + n.y() * n.y()); });
  unary("Asin", [](B n) { return n.dy() / Sqrt(1 - n.x() * n.x()); });
  unary("Acos", [](B n) { return -n.dy() / Sqrt(1 - n.x() * n.x()); });
  unary("Atan", [](B n) { return n.dy() / (1 + n.x() * n.x()); });
  unary("Sinh", [](B n) { return n.dy() * Op("Cosh", {n.x()}); });
  unary("Cosh", [](B n) { return n.dy() * Op("Sinh", {n.x()}); });
  unary("Tanh", [](B n) { return Kernel("TanhGrad", {n.dy(), n.y()}, {}, {n.x()})[0]; });
  unary("Asinh", [](B n) { return n.dy() / Sqrt(n.x() * n.x() + 1); });
  unary("Acosh", [](B n) { return n.dy() / Sqrt(n.x() * n.x() - 1); });
  unary("Atanh", [](B n) { return n.dy() / (1 - n.x() * n.x()); });
}

}  // namespace onnxgrad
