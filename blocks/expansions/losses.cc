// ONNX's two loss operators. Their function bodies would reduce 16-bit floats in 16 bits.

#include "blocks/expansions/expansions.h"
#include "blocks/likelihood.h"
#include "blocks/normalize.h"
#include "ir/graph.h"

namespace onnxgrad {
namespace {

Value Loss(const NodeView& n, Value log_probabilities) {
  LikelihoodOptions options{.class_weights = n.x(2)};
  if (n.has("ignore_index")) options.ignored_labels = {n.Int("ignore_index")};
  const LikelihoodTerms terms = NegativeLogLikelihood(log_probabilities, n.x(1), options);
  const std::string reduction = n.String("reduction", "mean");
  Value loss = reduction == "none" ? terms.losses : SumAll(terms.losses);
  if (reduction == "mean") loss = loss / SumAll(terms.weights);
  return Cast(loss, n.x().dtype());
}

}  // namespace

void AddLossExpansions(Expansions& table) {
  table[{kInternalDomain, kCrossEntropySum}] = [](const NodeView& n) { return Values{n.x()}; };
  table[{"", "NegativeLogLikelihoodLoss"}] = [](const NodeView& n) {
    return Values{Loss(n, Widen(n.x()))};
  };
  table[{"", "SoftmaxCrossEntropyLoss"}] = [](const NodeView& n) {
    const Value log_probabilities = Op("LogSoftmax", {Widen(n.x())}, {{"axis", 1}});
    return Values{Loss(n, log_probabilities), Cast(log_probabilities, n.x().dtype())};
  };
}

}  // namespace onnxgrad
