// Activations, softmax and Dropout. At a kink these take the side that PyTorch takes.

#include <numbers>

#include "autograd/rules.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

Value GeluGradient(Backward& n) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  const Value x = Widen(n.x());
  if (n.String("approximate", "none") != "tanh") {
    const Value density = Exp(x * x * -0.5) * (inv_sqrtpi / sqrt2);
    return Widen(n.dy()) * ((Op("Erf", {x * (1 / sqrt2)}) + 1) * 0.5 + x * density);
  }
  constexpr double kScale = sqrt2 * inv_sqrtpi;
  constexpr double kCubic = 0.044715 * kScale;
  const Value t = Tanh(x * (x * x * kCubic + kScale));
  return Widen(n.dy()) * (0.5 * (1 + t + x * (1 - t * t) * (x * x * (3 * kCubic) + kScale)));
}

Value SwishGradient(Backward& n) {
  const Value scaled = n.x() * n.Float("alpha", 1);
  const Value s = Sigmoid(scaled);
  return n.dy() * (s * (1 + scaled * (1 - s)));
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

Value DropoutGradient(Backward& n) {
  if (!IsRandom(n.node())) return n.dy();
  const DType dtype = n.dy().dtype();
  const Value ratio = n.x(1) ? Cast(n.x(1), dtype) : n.builder().Scalar(0.5, dtype);
  return Where(n.y(1), n.dy() / (1 - Where(n.x(2), ratio, 0)), 0);
}

}  // namespace

void AddActivationRules(Rules& rules) {
  using B = Backward&;
  const auto unary = [&rules](const char* op, Value (*gradient)(B)) {
    rules.Add(op, [gradient](B n) { return Grads{gradient(n)}; }).AnyRank().Only({0});
  };
  unary("Relu", [](B n) { return Where(n.y() > 0, n.dy(), 0); });
  unary("LeakyRelu", [](B n) { return Where(n.x() > 0, n.dy(), n.dy() * n.Float("alpha", 0.01)); });
  unary("ThresholdedRelu", [](B n) { return Where(n.x() > n.Float("alpha", 1), n.dy(), 0); });
  unary("Shrink", [](B n) { return Where(Abs(n.x()) > n.Float("lambd", 0.5), n.dy(), 0); });
  unary("Elu", [](B n) { return n.dy() * Where(n.x() > 0, 1, Exp(n.x()) * n.Float("alpha", 1)); });
  unary("Celu", [](B n) { return n.dy() * Where(n.x() > 0, 1, Exp(n.x() / n.Float("alpha", 1))); });
  unary("Selu", SeluGradient);
  unary("Sigmoid", [](B n) { return n.dy() * (n.y() * (1 - n.y())); });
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
  rules.Add(kInternalDomain, "SafeSoftmax", SoftmaxRule).AnyRank();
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
