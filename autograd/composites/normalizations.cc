#include <algorithm>

#include "autograd/composites/matchers.h"
#include "base/dim.h"
#include "blocks/indexing.h"

namespace onnxgrad {
namespace {

const Node* MadeBy(Value value, const char* op_type) {
  return ProducerIf(SkipCopies(value), op_type);
}

// The first result of `match` for the two operands in either order.
template <typename Match>
auto EitherWay(const Node& node, const Match& match) {
  auto found = match(node.inputs[0], node.inputs[1]);
  return found ? found : match(node.inputs[1], node.inputs[0]);
}

// A mean over all axes from `axis` on.
struct Mean {
  Value of;
  int64_t axis = 0;
};

std::optional<Mean> MatchMean(Value value) {
  const Node* node = MadeBy(value, "ReduceMean");
  if (node == nullptr) return std::nullopt;
  const NodeView n = View(*node);
  Ints axes = n.x(1).constant_ints().value_or(Ints());
  if (axes.empty() || n.Int("keepdims", 1) == 0 || !n.x().has_rank()) return std::nullopt;
  for (int64_t& axis : axes) axis = n.x().axis(axis);
  std::ranges::sort(axes);
  if (axes != AxisRange(axes[0], n.x().rank())) return std::nullopt;
  return Mean{SkipCopies(n.x()), axes[0]};
}

Value BaseOfPower(Value value, double power) {
  const Node* node = MadeBy(value, "Pow");
  return node != nullptr && node->inputs[1].constant_scalar() == power ? SkipCopies(node->inputs[0])
                                                                       : Value();
}

Value BaseOfSquare(Value value) {
  const Node* product = MadeBy(value, "Mul");
  if (product == nullptr) return BaseOfPower(value, 2);
  const Value base = SkipCopies(product->inputs[0]);
  return Identical(base, SkipCopies(product->inputs[1])) ? base : Value();
}

Value BaseOfRoot(Value value) {
  const Node* root = MadeBy(value, "Sqrt");
  return root != nullptr ? root->inputs[0] : BaseOfPower(value, 0.5);
}

Value BaseOfInverseRoot(Value value) {
  if (const Node* inverse = MadeBy(value, "Reciprocal")) return BaseOfRoot(inverse->inputs[0]);
  const Node* quotient = MadeBy(value, "Div");
  if (quotient == nullptr) return BaseOfPower(value, -0.5);
  return quotient->inputs[0].constant_scalar() == 1 ? BaseOfRoot(quotient->inputs[1]) : Value();
}

// x / sqrt(mean(x^2) + epsilon).
struct Unit {
  Value x;
  int64_t axis = 0;
  double epsilon = 0;
};

std::optional<Unit> MatchRadicand(Value radicand, Value x) {
  const Node* sum = MadeBy(radicand, "Add");
  if (sum == nullptr) return std::nullopt;
  return EitherWay(*sum, [x](Value average, Value small) -> std::optional<Unit> {
    const std::optional<Mean> mean = MatchMean(average);
    if (!mean || !Identical(BaseOfSquare(mean->of), SkipCopies(x))) return std::nullopt;
    const std::optional<double> epsilon = small.constant_scalar();
    return epsilon ? std::optional(Unit{SkipCopies(x), mean->axis, *epsilon}) : std::nullopt;
  });
}

std::optional<Unit> MatchUnit(Value value) {
  if (const Node* quotient = MadeBy(value, "Div")) {
    return MatchRadicand(BaseOfRoot(quotient->inputs[1]), quotient->inputs[0]);
  }
  const Node* product = MadeBy(value, "Mul");
  if (product == nullptr) return std::nullopt;
  return EitherWay(
      *product, [](Value x, Value factor) { return MatchRadicand(BaseOfInverseRoot(factor), x); });
}

// Whether `weight` has just the normalized axes of `x`, as every runtime's kernel takes it.
bool Fits(Value weight, Value x, int64_t axis) {
  return x.has_rank() && StaticDims(weight.type().shape) &&
         SameShape(weight.type().shape, Shape(x.shape().begin() + x.axis(axis), x.shape().end()));
}

Value MatchScaled(Value normalized, Value scale) {
  const std::optional<Unit> unit = MatchUnit(normalized);
  if (!unit || !Fits(scale, unit->x, unit->axis) ||
      !SameShape(unit->x.type().shape, normalized.type().shape))
    return {};
  const Attributes attributes = {{"axis", unit->axis - unit->x.rank()}, {"epsilon", unit->epsilon}};
  if (const Node* centered = ProducerIf(unit->x, "Sub")) {
    const std::optional<Mean> mean = MatchMean(centered->inputs[1]);
    if (mean && mean->axis == unit->axis && Identical(mean->of, SkipCopies(centered->inputs[0]))) {
      return LayerNormWithStatistics({mean->of, scale}, attributes);
    }
  }
  return Op("RMSNormalization", {unit->x, scale}, attributes);
}

Value MatchShifted(Value scaled, Value bias) {
  const Node* norm = MadeBy(scaled, "LayerNormalization");
  if (norm == nullptr || !Identical(SkipCopies(scaled), norm->outputs[0])) return {};
  const NodeView n = View(*norm);
  if (n.x(2) || !Fits(bias, n.x(), n.Int("axis", -1))) return {};
  return LayerNormWithStatistics({n.x(0), n.x(1), bias}, n.attributes());
}

}  // namespace

Value LayerNormWithStatistics(const Values& inputs, const Attributes& attributes) {
  return inputs[0].builder().Op("LayerNormalization", {inputs.begin(), inputs.end()}, attributes,
                                3)[0];
}

Value MatchNormalization(const Node& node) {
  if (node.Is("Mul")) return EitherWay(node, MatchScaled);
  if (node.Is("Add")) return EitherWay(node, MatchShifted);
  const bool lacks_statistics = node.Is("LayerNormalization") && node.outputs.size() == 1;
  return lacks_statistics ? LayerNormWithStatistics(node.inputs, node.attributes) : Value();
}

}  // namespace onnxgrad
