#include "blocks/expansions/activation.h"

#include <array>
#include <map>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/text.h"

namespace onnxgrad {
namespace {

// These are spelled out because onnxruntime has no float64 kernels for the operators of the same
// names. Exp never sees a positive number, so no untaken branch overflows.

Value Elu(Value x, double alpha) {
  const Value positive = x > 0;
  return Where(positive, x, alpha * (Exp(Where(positive, 0, x)) - 1));
}

Value Softplus(Value x) {
  const Value positive = x > 0;
  return Where(positive, x, 0) + Log(1 + Exp(Where(positive, -x, x)));
}

Value HardSigmoid(Value x, double alpha, double beta) {
  return Op("Clip", {alpha * x + beta, 0, 1});
}

struct Definition {
  Value (*apply)(Value x, double first, double second);
  std::vector<std::optional<double>> defaults;  // One per parameter.
};

const std::map<std::string, Definition>& Definitions() {
  constexpr std::nullopt_t kRequired = std::nullopt;
  static const std::map<std::string, Definition> kDefinitions = {
      {"affine", {[](Value x, double a, double b) { return a * x + b; }, {kRequired, kRequired}}},
      {"clip",
       {[](Value x, double low, double high) { return Op("Clip", {x, low, high}); },
        {kRequired, kRequired}}},
      {"elu", {[](Value x, double a, double) { return Elu(x, a); }, {1.0}}},
      {"hardsigmoid", {HardSigmoid, {0.2, 0.5}}},
      {"hardswish", {[](Value x, double, double) { return x * HardSigmoid(x, 1.0 / 6, 0.5); }, {}}},
      {"leakyrelu", {[](Value x, double a, double) { return Where(x > 0, x, a * x); }, {0.01}}},
      {"parametricsoftplus",
       {[](Value x, double a, double b) { return a * Softplus(b * x); }, {kRequired, kRequired}}},
      {"relu", {[](Value x, double, double) { return Op("Relu", {x}); }, {}}},
      {"scaledtanh",
       {[](Value x, double a, double b) { return a * Tanh(b * x); }, {kRequired, kRequired}}},
      {"selu",
       {[](Value x, double a, double gamma) { return gamma * Elu(x, a); },
        {1.6732632423543772, 1.0507009873554805}}},
      {"sigmoid", {[](Value x, double, double) { return Sigmoid(x); }, {}}},
      {"softplus", {[](Value x, double, double) { return Softplus(x); }, {}}},
      {"softsign", {[](Value x, double, double) { return x / (1 + Abs(x)); }, {}}},
      {"tanh", {[](Value x, double, double) { return Tanh(x); }, {}}},
      {"thresholdedrelu", {[](Value x, double a, double) { return Where(x > a, x, 0); }, {1.0}}},
  };
  return kDefinitions;
}

}  // namespace

Activation FindActivation(const std::string& name, const ActivationParameters& parameters,
                          NodeCheck& check) {
  const auto found = Definitions().find(absl::AsciiStrToLower(name));
  if (found == Definitions().end()) {
    check.That(false, Text("its activation ", Quote(name), " is not supported"));
    return [](Value x) { return x; };
  }
  const Definition& definition = found->second;
  std::array<double, 2> values{};
  for (size_t i = 0; i < definition.defaults.size(); ++i) {
    std::optional<double> value = parameters(i);
    if (!value) value = definition.defaults[i];
    check.That(value.has_value(), Text("its activation ", Quote(name),
                                       " has no default parameters, so the node must set them"));
    values.at(i) = value.value_or(0);
  }
  return [apply = definition.apply, values](Value x) { return apply(x, values[0], values[1]); };
}

}  // namespace onnxgrad
