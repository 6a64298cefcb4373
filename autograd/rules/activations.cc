// Activations, softmax and Dropout. At a kink these take the side that PyTorch takes.

#include <cmath>
#include <numbers>

#include "autograd/rules.h"
#include "autograd/sweep.h"
#include "blocks/indexing.h"
#include "blocks/kernels.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

Value GeluGradient(Backward& n) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  const Value x = Widen(n.x());
  if (n.String("approximate", "none") != "tanh") {
    const Value u = x * (1 / sqrt2);
    const Value density = Exp(std::log(2 * inv_sqrtpi) - u * u);
    return Widen(n.dy()) * ((Op("Erf", {u}) + 1 + u * density) * 0.5);
  }
  constexpr double kScale = sqrt2 * inv_sqrtpi;
  constexpr double kCubic = 0.044715 * kScale;
  const Value t = Tanh(x * (x * x * kCubic + kScale));
  return Widen(n.dy()) * (0.5 * (1 + t + x * (1 - t * t) * (x * x * (3 * kCubic) + kScale)));
}

Value SwishGradient(Backward& n) {
  return Kernel("QuickGeluGrad", {n.dy(), n.x()}, {{"alpha", n.Float("alpha", 1)}}, {n.x()})[0];
}

Value MishGradient(Backward& n) {
  const Value t = Tanh(Op("Softplus", {n.x()}));
  return n.dy() * (t + n.x() * Sigmoid(n.x()) * (1 - t * t));
}

Value SeluGradient(Backward& n) {
  const double gamma = n.Float("gamma", 1.05070102214813232421875);
  const double alpha = n.Float("alpha", 1.67326319217681884765625);
  return n.dy() * Where(n.x() > 0, gamma, Exp(n.x()) * (alpha * gamma));
}

Grads SoftmaxRule(Backward& n) {
  const Value y = Widen(n.y());
  const Value weighted = Widen(n.dy()) * y;
  return {weighted - y * ReduceSum(weighted, {n.Int("axis", -1)})};
}

Value LogSoftmaxGradient(Backward& n) {
  const Value dy = Widen(n.dy());
  return dy - Exp(Widen(n.y())) * ReduceSum(dy, {n.Int("axis", -1)});
}

// The probabilities, scaled, with each row's own class moved by the row's gradient.
Grads LogLikelihoodRule(Backward& n) {
  const Attributes axis = {{"axis", n.Int("axis")}};
  const Value dy = Widen(n.dy());
  const Value others = Exp(Widen(Op("LogSoftmax", {n.x()}, axis))) * -dy;
  return {Op("ScatterElements", {others, n.x(1), dy * (1 - Exp(Widen(n.y())))}, axis)};
}

Value DropoutGradient(Backward& n) {
  if (!IsRandom(n.node())) return n.dy();
  const DType dtype = n.dy().dtype();
  const Value ratio = n.x(1) ? Cast(n.x(1), dtype) : n.builder().Scalar(0.5, dtype);
  return GradientWhere(n, n.y(1)) * (1 / (1 - Where(n.x(2), ratio, 0)));
}

}  // namespace

void AddActivationRules(Rules& rules) {
  using B = Backward&;
  const auto unary = [&rules](const char* op, Value (*gradient)(B)) {
    rules.Add(op, [gradient](B n) { return Grads{gradient(n)}; }).AnyRank().Only({0});
  };
  unary("Relu", [](B n) { return GradientWhere(n, n.y() > 0); });
  unary("LeakyRelu", [](B n) { return Where(n.x() > 0, n.dy(), n.dy() * n.Float("alpha", 0.01)); });
  unary("ThresholdedRelu", [](B n) { return Where(n.x() > n.Float("alpha", 1), n.dy(), 0); });
  unary("Shrink", [](B n) { return Where(Abs(n.x()) > n.Float("lambd", 0.5), n.dy(), 0); });
  unary("Elu", [](B n) { return n.dy() * Where(n.x() > 0, 1, Exp(n.x()) * n.Float("alpha", 1)); });
  unary("Celu", [](B n) { return n.dy() * Where(n.x() > 0, 1, Exp(n.x() / n.Float("alpha", 1))); });
  unary("Selu", SeluGradient);
  unary("Sigmoid", [](B n) { return Kernel("SigmoidGrad", {n.dy(), n.y()}, {}, {n.x()})[0]; });
  unary("HardSigmoid",
        [](B n) { return Where((n.y() > 0) & (n.y() < 1), n.dy() * n.Float("alpha", 0.2), 0); });
  unary("HardSwish", [](B n) {
    return Where(n.x() > -3, Where(n.x() < 3, n.dy() * (n.x() / 3 + 0.5), n.dy()), 0);
  });
  unary("Softplus", [](B n) { return n.dy() * Sigmoid(n.x()); });
  unary("Softsign", [](B n) { return n.dy() / Pow(Abs(n.x()) + 1, 2); });
  unary("Gelu", GeluGradient);
  unary("Swish", SwishGradient);
  unary("Mish", MishGradient);
  unary("LogSoftmax", LogSoftmaxGradient);
  unary("Dropout", DropoutGradient);
  rules.Add("Softmax", SoftmaxRule).AnyRank();
  rules.Add(kInternalDomain, "SafeSoftmax", SoftmaxRule).AnyRank().Only({0});
  rules.Add(kInternalDomain, "LogLikelihood", LogLikelihoodRule).Only({0});
  rules
      .Add("PRelu",
           [](B n) {
             const Value positive = n.x() > 0;
             return Grads{Where(positive, n.dy(), n.dy() * n.x(1)),
                          Where(positive, 0, n.dy() * n.x())};
           })
      .Broadcasts();
}

}  // namespace onnxgrad
