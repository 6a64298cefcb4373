// Matrix products, Einsum, Det and the Fourier transform.

#include "absl/strings/match.h"
#include "autograd/rules.h"
#include "autograd/rules/products.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"
#include "shape/einsum.h"

namespace onnxgrad {
namespace {

Value Gemm(Value a, bool transpose_a, Value b, bool transpose_b, double alpha = 1) {
  return Op("Gemm", {a, b}, {{"transA", transpose_a}, {"transB", transpose_b}, {"alpha", alpha}});
}

Grads GemmRule(Backward& n) {
  const bool ta = n.Int("transA") != 0;
  const bool tb = n.Int("transB") != 0;
  const double alpha = n.Float("alpha", 1);
  const double beta = n.Float("beta", 1);
  const Value dy = n.dy();
  return {ta ? Gemm(n.x(1), tb, dy, true, alpha) : Gemm(dy, false, n.x(1), !tb, alpha),
          tb ? Gemm(dy, true, n.x(0), ta, alpha) : Gemm(n.x(0), !ta, dy, false, alpha),
          beta == 1 ? dy : dy * beta};
}

// Contracts the output's gradient with the other operands. An axis that only this operand has was
// summed over, so the gradient repeats along it; an axis named twice was a diagonal.
Value EinsumGradient(Backward& n, const EinsumEquation& equation, size_t index) {
  std::string terms = equation.output;
  Operands operands = {n.dy()};
  for (size_t i = 0; i < n.inputs().size(); ++i) {
    if (i == index) continue;
    terms += "," + equation.inputs[i];
    operands.emplace_back(n.x(i));
  }
  const Value x = n.x(index);
  const std::string& letters = equation.inputs[index];
  std::string result;
  Ints absent;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (absl::StrContains(terms, letters[axis]) && !absl::StrContains(result, letters[axis])) {
      result += letters[axis];
    } else {
      absent.push_back(axis);
    }
  }
  Value gradient =
      terms == result ? n.dy() : Op("Einsum", operands, {{"equation", terms + "->" + result}});
  gradient = Expand(Unsqueeze(gradient, absent), {ShapeOf(x)});
  const auto positions = [&](int64_t axis) {
    return AlongAxis(Iota(SizeOf(x, axis)), axis, x.rank());
  };
  for (const int64_t axis : absent) {
    const auto first = static_cast<int64_t>(letters.find(letters[axis]));
    if (first != axis) gradient = Where(Equal(positions(first), positions(axis)), gradient, 0);
  }
  return gradient;
}

Grads EinsumRule(Backward& n) {
  const std::optional<EinsumEquation> equation = ParseEinsum(n);
  Grads grads(n.inputs().size());
  for (size_t i = 0; equation && i < grads.size(); ++i) {
    if (n.needs(i)) grads[i] = EinsumGradient(n, *equation, i);
  }
  return grads;
}

// ONNX has no inverse. Cofactor (i, j) is the determinant with row i replaced by the j-th unit
// vector, which is right for singular matrices too, but takes n^4 elements of memory.
Grads DetRule(Backward& n) {
  const Value positions = Iota(SizeOf(n.x(), -1));
  const Value identity = Equal(Unsqueeze(positions, {1}), positions);
  const Value replaced =
      Where(Unsqueeze(identity, {1, 3}), Indicator(Unsqueeze(identity, {1}), n.x().dtype()),
            Unsqueeze(n.x(), {-4, -3}));
  return {Unsqueeze(n.dy(), {-2, -1}) * Op("Det", {replaced})};
}

// The adjoint of a transform is the opposite transform, scaled. The axis may be a run-time value.
Grads DftRule(Backward& n) {
  const Builder builder = n.builder();
  const int64_t rank = n.x().rank();
  const Value given = JoinSizes(builder, {n.x(2) ? n.x(2) : builder.Index(-2)});
  const Value axis = Where(given < 0, given + rank, given);
  const auto size = [&](Value tensor) { return Gather(ShapeOf(tensor), axis); };
  const bool inverse = n.Int("inverse") != 0;
  const bool halved = n.Int("onesided") != 0;
  const Value length = inverse ? size(n.y()) : n.x(1) ? JoinSizes(builder, {n.x(1)}) : size(n.x());

  const Value dy = Widen(n.dy());
  Value dx = Op("DFT", {inverse ? dy : FitAxis(dy, axis, length), Value(), AsScalar(axis)},
                {{"inverse", !inverse}, {"onesided", inverse && halved}});
  const Value scale = Cast(AsScalar(length), dy.dtype());
  dx = inverse ? dx / scale : dx * scale;
  if (inverse && halved) {
    // Each bin stood for its mirror image too, except those that are their own.
    const Value bins = Iota(size(dx));
    const Value counts =
        Where(Equal(bins, 0) | Equal(bins * 2, length), builder.Scalar(1, dy.dtype()), 2);
    dx = dx * Reshape(counts, {Where(Equal(builder.List(AxisRange(0, rank)), axis), size(dx), 1)});
  }
  return {Slice(FitAxis(dx, axis, size(n.x())), -1, 0, SizeOf(n.x(), -1))};
}

}  // namespace

Grads MatMulGradients(Value a, Value b, Value dy) {
  if (b.rank() == 1) {
    const Value column = Unsqueeze(dy, {-1});
    return {column * b, column * a};
  }
  if (a.rank() == 1)
    return {Squeeze(MatMul(b, Unsqueeze(dy, {-1})), {-1}), Unsqueeze(a, {1}) * Unsqueeze(dy, {-2})};
  // A weight matrix: each gradient is one Gemm, with no transposed copy and no sum over a batch.
  if (b.rank() == 2) {
    return {ReshapeLike(Gemm(Rows(dy), false, b, true), a), Gemm(Rows(a), true, Rows(dy), false)};
  }
  return {MatMul(dy, SwapLastAxes(b)), MatMul(SwapLastAxes(a), dy)};
}

void AddLinearAlgebraRules(Rules& rules) {
  rules.Add("MatMul", [](Backward& n) { return MatMulGradients(n.x(0), n.x(1), n.dy()); })
      .Broadcasts()
      .KnownRanks();
  rules.Add("Gemm", GemmRule).Broadcasts();
  rules.Add("Einsum", EinsumRule).Broadcasts().KnownRanks();
  rules.Add("Det", DetRule);
  rules.Add("DFT", DftRule).Only({0});
}

}  // namespace onnxgrad
