#include "loss/probabilities.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "base/dim.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "blocks/normalize.h"
#include "loss/feature_axis.h"

namespace onnxgrad {
namespace {

using Found = std::optional<Probabilities>;

// Probabilities in float32 tell nothing closer to 0 or 1 than this.
constexpr double kLeastProbability = 1e-7;

constexpr int kMostSteps = 256;  // Of a search from the output backwards.

Value LogSigmoid(Value z) { return Min(z, 0) - Log(1 + Exp(-Abs(z))); }

Value Logarithms(const Probabilities& found) {
  if (!found.scores) return {};
  if (found.activation == Activation::kSigmoid) return LogSigmoid(Widen(found.scores));
  return found.axis ? Op("LogSoftmax", {Widen(found.scores)}, {{"axis", *found.axis}})
                    : found.scores;
}

Found Activated(Activation activation, Value scores, int64_t axis = -1) {
  Probabilities found{activation, scores, scores};
  if (activation == Activation::kSigmoid) return found;
  if (!scores.has_rank()) return Probabilities{activation, scores};
  found.axis = scores.axis(axis);
  return found;
}

// Unlike constant_scalar(), this leaves the value free to train, as a temperature may.
std::optional<double> NumberIn(Value value) {
  const std::optional<Contents>& contents = value.def()->contents;
  if (!contents || contents->size() != 1) return std::nullopt;
  const Element& element = contents->front();
  return element.real ? element.real : std::optional<double>(element.integer.constant());
}

// The other operand of a binary operator, if one of the two is that number.
Value Beside(double number, const Node* node) {
  if (node == nullptr) return {};
  return NumberIn(node->inputs[0]) == number   ? node->inputs[1]
         : NumberIn(node->inputs[1]) == number ? node->inputs[0]
                                               : Value();
}

// What is added against a division by zero: a tiny number, or one that is zero unless a sum is.
bool IsGuard(Value addend) {
  if (const Node* product = ProducerIf(addend, "Mul")) addend = product->inputs[0];
  const Node* cast = ProducerIf(addend, "Cast");
  return std::abs(NumberIn(addend).value_or(1)) <= 1e-5 ||
         (cast != nullptr && ProducerIf(cast->inputs[0], "Not") != nullptr);
}

Value WithoutGuard(Value x) {
  const Node* sum = ProducerIf(SkipCopies(x), "Add");
  return SkipCopies(sum == nullptr            ? x
                    : IsGuard(sum->inputs[1]) ? sum->inputs[0]
                    : IsGuard(sum->inputs[0]) ? sum->inputs[1]
                                              : x);
}

// The input that the node hands on as good as unchanged, if any.
Value HandedOn(const Node& node) {
  const NodeView n = View(node);
  if (node.Is("Mul")) return Beside(1, &node);
  if (node.Is("Add") && !Identical(WithoutGuard(n.y()), n.y())) return WithoutGuard(n.y());
  const bool only_guards = node.Is("Clip") && (!n.x(1) || NumberIn(n.x(1)).value_or(1) <= 0.01) &&
                           (!n.x(2) || NumberIn(n.x(2)).value_or(0) >= 0.99);
  const bool is_copy = IsOneOf(node.op_type, {"Identity", "QuantizeLinear", "DequantizeLinear"}) ||
                       (IsOneOf(node.op_type, {"Cast", "CastLike"}) && IsFloat(n.x().dtype()) &&
                        IsFloat(n.y().dtype())) ||
                       (node.Is("Dropout") && !IsRandom(node)) ||
                       (node.Is("Div") && NumberIn(n.x(1)) == 1);
  return only_guards || is_copy ? n.x() : Value();
}

// The axis along which the node divides `part` by its sum, if it does.
std::optional<int64_t> NormalizedAxis(const Node& node, Value part) {
  const NodeView n = View(node);
  if (node.op_type == "Normalizer" && n.String("norm") == "L1") return -1;
  if (node.Is("LpNormalization") && n.Int("p", 2) == 1) return n.Int("axis", -1);
  if (!node.Is("Div") && !node.Is("Mul")) return std::nullopt;
  bool divides = node.Is("Div");
  const Node* sum = Producer(WithoutGuard(n.x(1)));
  for (; sum != nullptr && IsOneOf(sum->op_type, {"Identity", "Cast", "Reshape", "Unsqueeze",
                                                  "Expand", "Reciprocal"});
       sum = Producer(sum->inputs[0])) {
    if (sum->Is("Reciprocal")) divides = !divides;
  }
  if (!divides || sum == nullptr || !(sum->Is("ReduceSum") || sum->Is("ReduceL1")))
    return std::nullopt;
  const Node* absolute = ProducerIf(sum->inputs[0], "Abs");
  const std::optional<Ints> axes = View(*sum).x(1).constant_ints();
  const bool sums_part =
      Identical(SkipCopies((absolute != nullptr ? absolute : sum)->inputs[0]), part);
  return sums_part && axes && axes->size() == 1 ? std::optional(axes->front()) : std::nullopt;
}

Found SpelledOutLogSoftmax(const Node& node) {
  const Node* total = node.Is("Sub") ? ProducerIf(node.inputs[1], "ReduceLogSumExp") : nullptr;
  if (total == nullptr || !Identical(total->inputs[0], node.inputs[0])) return std::nullopt;
  const std::optional<Ints> axes = View(*total).x(1).constant_ints();
  if (!axes || axes->size() != 1) return std::nullopt;
  return Activated(Activation::kLogSoftmax, node.inputs[0], axes->front());
}

// The sigmoids of -z and z sum to one.
Found SigmoidOf(Value scores) {
  Found found = Activated(Activation::kSigmoid, scores);
  const Node* pair = ProducerIf(SkipCopies(scores), "Concat");
  const Node* negation =
      pair != nullptr && pair->inputs.size() == 2 ? ProducerIf(pair->inputs[0], "Neg") : nullptr;
  if (negation == nullptr || !Identical(negation->inputs[0], pair->inputs[1])) return found;
  found = Activated(Activation::kSoftmax, Logarithms(*found), View(*pair).Int("axis"));
  found->source = scores;
  return found;
}

// 1 / (1 + exp(-z)), exp(z) / (1 + exp(z)), or tanh(z / 2) / 2 + 1 / 2.
Found SpelledOutSigmoid(const Node& node) {
  const Value half = node.Is("Add") ? Beside(0.5, &node) : Value();
  if (const Node* tanh = ProducerIf(Beside(0.5, ProducerIf(half, "Mul")), "Tanh"))
    return Activated(Activation::kSigmoid, 2 * tanh->inputs[0]);
  if (!node.Is("Div") && !node.Is("Reciprocal")) return std::nullopt;
  const Value power = Beside(1, ProducerIf(node.inputs.back(), "Add"));
  const Node* exp = ProducerIf(power, "Exp");
  if (exp == nullptr) return std::nullopt;
  if (Identical(node.inputs[0], power)) return Activated(Activation::kSigmoid, exp->inputs[0]);
  if (node.Is("Div") && NumberIn(node.inputs[0]) != 1) return std::nullopt;
  const Node* negation = ProducerIf(exp->inputs[0], "Neg");
  return Activated(Activation::kSigmoid,
                   negation != nullptr ? negation->inputs[0] : -exp->inputs[0]);
}

class Finder {
 public:
  Found Find(Value tensor) {
    const Node* node = Producer(tensor);
    if (node == nullptr || --steps_left_ < 0) return std::nullopt;
    const NodeView n = View(*node);
    if (node->Is("If"))
      return Mixture({Subgraph(*node, "then_branch").outputs[OutputIndex(tensor)],
                      Subgraph(*node, "else_branch").outputs[OutputIndex(tensor)]});
    if (!n.x() || OutputIndex(tensor) > 0) return std::nullopt;
    if (const Value input = HandedOn(*node)) return Find(input);
    if (node->Is("Softmax")) return Activated(Activation::kSoftmax, n.x(), n.Int("axis", -1));
    if (node->Is("LogSoftmax")) return Activated(Activation::kLogSoftmax, n.x(), n.Int("axis", -1));
    if (node->Is("Sigmoid")) return SigmoidOf(n.x());
    if (node->Is("HardSigmoid")) return Probabilities{Activation::kSigmoid, n.x()};
    if (node->IsMicrosoft("QLinearSoftmax") || node->IsMicrosoft("QLinearSigmoid"))
      return Quantized(n);
    if (Found found = SpelledOutSigmoid(*node)) return found;
    if (const auto axis = NormalizedAxis(*node, WithoutGuard(n.x())))
      return Normalized(WithoutGuard(n.x()), *axis);
    if (Found found = SpelledOutLogSoftmax(*node)) return found;
    if (node->Is("Concat")) return Joined(n);
    if (node->Is("Mean")) return Mixture(node->inputs);
    if (node->Is("Sub") && NumberIn(n.x()) == 1) return Complement(n.x(1));
    if (IsOneOf(node->op_type, {"Add", "Sum", "Mul", "Div"})) {
      Values parts;
      const bool is_mean = std::abs(AddUpShares(tensor, parts) - 1) < 1e-3 && parts.size() > 1;
      return is_mean ? Mixture(parts) : std::nullopt;
    }
    if (node->Is("Log") || node->Is("Exp")) {
      Found found = Find(n.x());
      if (!found ||
          found->activation != (node->Is("Log") ? Activation::kSoftmax : Activation::kLogSoftmax))
        return std::nullopt;
      found->activation = node->Is("Log") ? Activation::kLogSoftmax : Activation::kSoftmax;
      return found;
    }
    return Rearranged(n);
  }

 private:
  static Found Quantized(const NodeView& n) {
    const Value scores = Op("DequantizeLinear", {n.x(), n.x(1), n.x(2)});
    if (n.op_type() == "QLinearSigmoid") return Activated(Activation::kSigmoid, scores);
    // Before opset 13, a softmax ran over all axes from `axis` on.
    const int64_t axis = n.Int("axis", -1);
    const bool has_one_axis =
        n.Int("opset") >= 13 || axis == -1 || (scores.has_rank() && axis == scores.rank() - 1);
    return has_one_axis ? Activated(Activation::kSoftmax, scores, axis)
                        : Probabilities{Activation::kSoftmax, scores};
  }

  Found Normalized(Value part, int64_t axis) {
    if (const Node* exp = ProducerIf(part, "Exp"))
      return Activated(Activation::kSoftmax, exp->inputs[0], axis);
    const Found inner = Find(part);
    if (!inner || inner->activation == Activation::kLogSoftmax) return std::nullopt;
    Found found =
        inner->scores ? Activated(Activation::kSoftmax, Logarithms(*inner), axis) : Probabilities();
    found->source = inner->source;
    return found;
  }

  // The sum of the constant factors in a weighted sum of `parts`.
  double AddUpShares(Value sum, Values& parts) {
    const Node* node = Producer(SkipCopies(sum));
    if (node != nullptr && --steps_left_ > 0) {
      if (node->Is("Add") || node->Is("Sum")) {
        double total = 0;
        for (const Value term : node->inputs) total += IsGuard(term) ? 0 : AddUpShares(term, parts);
        return total;
      }
      for (size_t i = node->Is("Mul") ? 0 : 1; (node->Is("Mul") || node->Is("Div")) && i < 2; ++i) {
        if (const double factor = NumberIn(node->inputs[i]).value_or(0); factor > 0)
          return AddUpShares(node->inputs[1 - i], parts) * (node->Is("Mul") ? factor : 1 / factor);
      }
    }
    parts.push_back(sum);
    return 1;
  }

  Found Complement(Value part) {
    Found found = Find(part);
    if (!found || found->activation != Activation::kSigmoid) return Mixture({part});
    if (found->scores) found->scores = -found->scores;
    return found;
  }

  // Probabilities without raw scores, if all the parts are probabilities.
  Found Mixture(const Values& parts) {
    Found found;
    for (const Value part : parts) {
      found = Find(part);
      if (!found || found->activation == Activation::kLogSoftmax) return std::nullopt;
    }
    return Probabilities{found->activation, found->source};
  }

  Found Joined(const NodeView& n) {
    Values scores;
    Found found;
    for (const Value part : n.inputs()) {
      found = Find(part);
      if (!found || found->activation != Activation::kSigmoid || !found->scores)
        return Mixture(n.inputs());
      scores.push_back(found->scores);
    }
    found->scores = Concat(scores, n.Int("axis"));
    // scikit-learn gives two classes as 1 - p and p.
    const auto is_complement = [](Value a, Value b) {
      return Identical(SkipCopies(Beside(1, ProducerIf(SkipCopies(a), "Sub"))), SkipCopies(b));
    };
    if (scores.size() != 2 || !(is_complement(n.x(0), n.x(1)) || is_complement(n.x(1), n.x(0))))
      return found;
    Found pair = Activated(Activation::kSoftmax, Logarithms(*found), n.Int("axis"));
    pair->source = found->source;
    return pair;
  }

  // An operator that only moves or picks elements does the same to the scores.
  Found Rearranged(const NodeView& n) {
    const std::string& op = n.op_type();
    const bool averages = IsOneOf(op, {"ReduceMean", "AveragePool", "GlobalAveragePool", "Resize"});
    const bool keeps_count = n.x().has_rank() && n.y().has_rank() &&
                             Same(Product(n.x().shape()), Product(n.y().shape()));
    const bool moves = IsOneOf(op, {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}) ||
                       (op == "ReduceMean" && keeps_count);
    if (averages && !moves) return Mixture({n.x()});
    if (!moves && !IsOneOf(op, {"Slice", "Gather", "Expand", "ReduceMax", "ReduceMin", "MaxPool",
                                "GlobalMaxPool"}))
      return std::nullopt;
    Found found = Find(n.x());
    if (!found || !found->scores) return found;
    const std::optional<int64_t> axis =
        found->axis && moves ? AxisAfter(n, *found->axis) : std::nullopt;
    Operands inputs(n.inputs().begin(), n.inputs().end());
    inputs[0] = found->axis && !axis ? Logarithms(*found) : found->scores;
    found->scores = WithShape(Op(op, inputs, n.attributes()), n.y().type().shape);
    found->axis = axis;
    return found;
  }

  int steps_left_ = kMostSteps;
};

}  // namespace

std::optional<Probabilities> FindProbabilities(Value tensor) { return Finder().Find(tensor); }

Value ActivatedBefore(Value tensor) {
  Value scores;
  Values pending = {tensor};
  for (size_t i = 0; i < pending.size(); ++i) {
    const Node* node = Producer(pending[i]);
    if (!IsFloat(pending[i].dtype()) || pending[i].def()->tensor != nullptr) continue;
    if (node == nullptr || pending.size() > kMostSteps ||
        IsOneOf(node->op_type, {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Log"}) ||
        node->op_type.ends_with("Normalization") || !node->domain.empty())
      return {};
    if (node->Is("Softmax") || node->Is("Sigmoid")) {
      scores = node->inputs[0];
    } else {
      std::ranges::copy_if(node->inputs, std::back_inserter(pending),
                           [](Value x) { return bool{x}; });
    }
  }
  return scores;
}

Value ScoresForSoftmax(const Probabilities& found, Value tensor) {
  if (found.axis) return found.scores;
  if (found.scores) return Logarithms(found);
  return found.activation == Activation::kLogSoftmax ? tensor
                                                     : Log(Max(Widen(tensor), kLeastProbability));
}

Value ScoresForSigmoid(const Probabilities& found, Value tensor) {
  if (found.scores && found.activation == Activation::kSigmoid) return found.scores;
  const Value logarithms = found.scores ? Logarithms(found) : ScoresForSoftmax(found, tensor);
  return logarithms - Log(Max(1 - Exp(logarithms), kLeastProbability));
}

std::string ToString(Activation activation) {
  return activation == Activation::kSigmoid   ? "sigmoid"
         : activation == Activation::kSoftmax ? "softmax"
                                              : "log_softmax";
}

void WarnOfDoubleActivation(Value loss, std::vector<std::string>& warnings) {
  for (const Node* node : TopologicalOrder({loss}, nullptr)) {
    // The library's binary cross-entropy is told by its first step, which tests the scores' sign.
    const bool is_binary = node->generated && node->Is("Greater") && NumberIn(node->inputs[1]) == 0;
    if (!is_binary && !node->Is("LogSoftmax") && !node->Is("SoftmaxCrossEntropyLoss")) continue;
    const Found found = FindProbabilities(node->inputs[0]);
    if (!found || found->activation == Activation::kLogSoftmax) continue;
    warnings.push_back(
        Text("the loss takes raw scores, but gets the result of a ", found->activation,
             ", and applies its own activation on top. Give it the tensor before that, ",
             Describe(found->source), "."));
  }
}

}  // namespace onnxgrad
