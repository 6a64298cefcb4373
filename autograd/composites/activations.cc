#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "autograd/composites/matchers.h"
#include "base/dim.h"

namespace onnxgrad {
namespace {

constexpr int kDeepest = 6;

bool IsArithmetic(const Node* node) {
  return node != nullptr && node->inputs.size() == 2 &&
         (node->Is("Add") || node->Is("Sum") || node->Is("Mul") || node->Is("Div") ||
          node->Is("Pow"));
}

// `value`, and what a few steps of arithmetic compute it from.
void Collect(Value value, int depth, Values& found) {
  found.push_back(SkipCopies(value));
  const Node* node = Producer(found.back());
  if (depth == 0 || !IsArithmetic(node)) return;
  for (const Value input : node->inputs) Collect(input, depth - 1, found);
}

struct Assignment {
  Value value;
  double number = 0;
};

// NaN unless `value` is a polynomial of the assigned values alone.
double Evaluate(Value value, std::span<const Assignment> assigned, int depth = kDeepest) {
  value = SkipCopies(value);
  for (const auto& [variable, number] : assigned) {
    if (Identical(value, variable)) return number;
  }
  if (const std::optional<double> constant = value.constant_scalar()) return *constant;
  const Node* node = Producer(value);
  if (depth == 0 || !IsArithmetic(node)) return NAN;
  const double a = Evaluate(node->inputs[0], assigned, depth - 1);
  if (std::isnan(a)) return a;
  if (node->Is("Div")) return a / node->inputs[1].constant_scalar().value_or(NAN);
  if (node->Is("Pow")) {
    const double power = node->inputs[1].constant_scalar().value_or(0);
    return power == 2 || power == 3 ? std::pow(a, power) : NAN;
  }
  const double b = Evaluate(node->inputs[1], assigned, depth - 1);
  return node->Is("Mul") ? a * b : a + b;
}

// Exporters order and group the factors in many ways, so a spelling is told by its values. The
// tolerance is that of constants rounded to float32.
bool Computes(Value result, Value x, Value gate, const auto& formula) {
  constexpr std::pair<double, double> kPoints[] = {
      {0.37, 0.61}, {-1.9, 0.23}, {4.3, -0.47}, {-23, 0.89}};
  return std::ranges::all_of(kPoints, [&](const auto& point) {
    const Assignment assigned[] = {{x, point.first}, {gate, point.second}};
    const double expected = formula(point.first, point.second);
    return std::abs(Evaluate(result, assigned) - expected) <= 3e-7 * std::abs(expected);
  });
}

// Each of these activations is x times a function of a `gate`, which is Sigmoid, Erf or Tanh.
Value MatchGated(Value result, const Node& gate, Value x) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  const auto argument_is = [&](const auto& formula) {
    return Computes(gate.inputs[0], x, {}, formula);
  };
  if (gate.Is("Sigmoid")) {
    const Assignment one[] = {{x, 1}};
    const double alpha = Evaluate(gate.inputs[0], one);
    const bool matches = argument_is([alpha](double v, double) { return alpha * v; }) &&
                         Computes(result, x, gate.outputs[0], std::multiplies());
    return matches ? Op("Swish", {x}, {{"alpha", alpha}}) : Value();
  }
  const auto gelu = [](double v, double g) { return v * (1 + g) / 2; };
  if (!Computes(result, x, gate.outputs[0], gelu)) return {};
  if (gate.Is("Erf")) {
    return argument_is([](double v, double) { return v / sqrt2; }) ? Op("Gelu", {x}) : Value();
  }
  const auto cubic = [](double v, double) {
    return sqrt2 * inv_sqrtpi * (v + 0.044715 * v * v * v);
  };
  return argument_is(cubic) ? Op("Gelu", {x}, {{"approximate", "tanh"}}) : Value();
}

}  // namespace

Value MatchActivation(const Node& node) {
  if (!node.Is("Mul") && !node.Is("Div")) return {};
  const Value result = node.outputs[0];
  Values factors;
  Collect(result, /*depth=*/3, factors);
  for (const Value factor : factors) {
    const Node* gate = Producer(factor);
    if (gate == nullptr || !(gate->Is("Sigmoid") || gate->Is("Erf") || gate->Is("Tanh"))) continue;
    for (const Value x : factors) {
      if (x.dtype() != result.dtype() || !SameShape(x.type().shape, result.type().shape)) continue;
      if (const Value activation = MatchGated(result, *gate, x)) return activation;
    }
  }
  return {};
}

}  // namespace onnxgrad
