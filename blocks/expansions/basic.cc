// Operators that are a few lines of others.

#include "blocks/expansions/expansions.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "blocks/normalize.h"
#include "ir/graph.h"

namespace onnxgrad {
namespace {

// Since opset 29, A may have any rank; the rule and older opsets want a matrix.
Values ExpandGemm(const NodeView& n) {
  const Value a = n.Int("transA") != 0 && n.x().rank() > 1 ? SwapLastAxes(n.x()) : n.x();
  const Value y =
      MatMul(a, n.Int("transB") != 0 ? SwapLastAxes(n.x(1)) : n.x(1)) * n.Float("alpha", 1);
  return {n.x(2) && n.Float("beta", 1) != 0 ? y + n.x(2) * n.Float("beta", 1) : y};
}

// Writes rows of `update` into the cache, at a position of each sample's own.
Values ExpandTensorScatter(const NodeView& n) {
  const Value update = n.x(1);
  const int64_t axis = n.x().axis(n.Int("axis", -2));
  Value positions = AlongAxis(Iota(SizeOf(update, axis)), axis, update.rank());
  if (n.x(2)) positions = positions + AlongAxis(n.x(2), 0, update.rank());
  if (n.String("mode") == "circular") positions = Op("Mod", {positions, SizeOf(n.x(), axis)});
  return {Op("ScatterElements", {n.x(), Expand(positions, {ShapeOf(update)}), update},
             {{"axis", axis}})};
}

// Rounding 1 + x loses the digits of a small x; the quotient puts them back.
Values ExpandLog1p(const NodeView& n) {
  const Value x = Widen(n.x());
  const Value stored = (x + 1) - 1;
  const Value plain = Equal(stored, 0) | Equal(stored, x);
  const Value correction = Where(plain, 1, x / stored);
  return {Cast(Where(Equal(stored, 0), x, Log(x + 1) * correction), n.x().dtype())};
}

// By tanh, which keeps the digits that exp(x) - 1 loses near 0.
Values ExpandExpm1(const NodeView& n) {
  const Value x = Widen(n.x());
  return {Cast(Tanh(x * 0.5) * (Exp(x) + 1), n.x().dtype())};
}

// A running product as a sum of logarithms would lose exact zeros and digits, so this multiplies.
Values ExpandCumProd(const NodeView& n) {
  const std::optional<Ints> given = n.x(1).constant_ints();
  if (!given || given->size() != 1) return {n.builder().Fail("its axis must be a constant")};
  const auto orient = [&](Value x) { return n.Int("reverse") != 0 ? Flip(x, 0) : x; };
  const Value x = orient(MoveAxis(n.x(), given->front(), 0));
  const Value ones = Full(n.builder(), {ShapeOf(x, 1, x.rank())}, 1, x.dtype());
  const Values results = Repeat(SizeOf(x, 0), {ones}, [&](Value step, const Values& product) {
    const Value next = product[0] * Gather(x, step);
    return Values{next, n.Int("exclusive") != 0 ? product[0] : next};
  });
  return {MoveAxis(orient(ReshapeLike(results[1], x)), 0, given->front())};
}

}  // namespace

void AddBasicExpansions(Expansions& table) {
  table[{"", "Gemm"}] = ExpandGemm;
  table[{"", "TensorScatter"}] = ExpandTensorScatter;
  table[{"", "Log1p"}] = ExpandLog1p;
  table[{"", "Expm1"}] = ExpandExpm1;
  table[{"", "CumProd"}] = ExpandCumProd;
  table[{"", "CastLike"}] = [](const NodeView& n) {
    Attributes attributes = n.attributes();
    attributes.emplace("to", n.x(1).dtype());
    return Values{Op("Cast", {n.x()}, attributes)};
  };
  table[{"", "Mod"}] = [](const NodeView& n) {
    if (n.Int("fmod") != 0 || !IsFloat(n.x().dtype())) {
      return Values{n.builder().Fail("this opset has no such Mod")};
    }
    return Values{n.x() - Op("Floor", {n.x() / n.x(1)}) * n.x(1)};
  };
  table[{"", "Swish"}] = [](const NodeView& n) {
    // Spelled as its gradient is, so that the two share their nodes.
    return Values{n.x() * Sigmoid(n.x() * n.Float("alpha", 1))};
  };
  table[{kInternalDomain, "LogLikelihood"}] = [](const NodeView& n) {
    return Values{
        Op("GatherElements", {Op("LogSoftmax", {n.x()}, n.attributes()), n.x(1)}, n.attributes())};
  };
  table[{kInternalDomain, "StopGradient"}] = [](const NodeView& n) { return Values{n.x()}; };
  table[{kInternalDomain, "SafeSoftmax"}] = [](const NodeView& n) {
    const Value y = Op("Softmax", {n.x()}, n.attributes());
    return Values{Where(n.x(1) ? n.x(1) : Op("IsNaN", {y}), 0, y)};
  };
}

}  // namespace onnxgrad
