// The linear models and support vector machines of ai.onnx.ml. Where ONNX's text leaves room, they
// compute what onnxruntime does.

#include "blocks/expansions/ml_predictors.h"

#include <algorithm>
#include <numbers>
#include <utility>

#include "blocks/expansions/constants.h"
#include "blocks/expansions/expansions.h"
#include "blocks/expansions/heads.h"
#include "blocks/expansions/node_check.h"
#include "ir/graph.h"
#include "shape/ml_domain.h"

namespace onnxgrad {
namespace {

NodeCheck CheckPredictor(const NodeView& n) {
  NodeCheck check(n);
  check.OneOf("post_transform", {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"})
      .That(!n.x().has_rank() || n.x().rank() == 1 || n.x().rank() == 2,
            Text("its input must have the rank 1 or 2, but is ", Describe(n.x())));
  return check;
}

// The input as a float32 matrix.
Value Samples(const NodeView& n, const Operand& features) {
  const Value x = Cast(n.x(), DType::kFloat32);
  return x.has_rank() && x.rank() == 2 ? x : Reshape(x, {-1, features});
}

// Winitzki's approximation, arranged so that its derivative is finite at one half.
Value Probit(Value probability) {
  constexpr double kFit = 0.147;
  const Value x = 2 * probability - 1;
  const Value square = x * x;
  const Value is_small = square < 0.01;
  const Value large = Where(is_small, 0.5, square);
  const Value ratio = Where(is_small, 1 + square * (0.5 + square / 3), -Log(1 - large) / large);
  const Value middle = 2 / (std::numbers::pi * kFit) - ratio * square / 2;
  const Value root = Sqrt(middle * middle + ratio * square / kFit);
  return x * Sqrt(ratio * (2 / kFit) / (middle + root));
}

// Of the transforms, only the probit applies to a lone score.
Value Transformed(const NodeView& n, Value scores, bool is_lone) {
  const std::string transform = n.String("post_transform", "NONE");
  if (transform == "PROBIT") return Probit(scores);
  if (transform == "NONE" || is_lone) return scores;
  if (transform == "LOGISTIC") return Sigmoid(scores);
  if (transform == "SOFTMAX_ZERO") scores = KeepScores(Abs(scores) > 1e-7, scores);
  return Op("Softmax", {scores}, {{"axis", 1}});
}

Value Label(const NodeView& n, Value index) {
  const std::vector<std::string> strings = n.StringList("classlabels_strings");
  return Gather(strings.empty() ? ConstantList(n.builder(), n.IntList("classlabels_ints"))
                                : ConstantList(n.builder(), strings),
                index);
}

Value BestClass(Value scores) { return Op("ArgMax", {scores}, {{"axis", 1}, {"keepdims", 0}}); }

Values Classified(const NodeView& n, Value scores) {
  if (!scores.dim(1).Is(1)) return {Label(n, BestClass(scores)), Transformed(n, scores, false)};
  // A lone score is that of the second of two classes.
  const Value second = n.String("post_transform") == "LOGISTIC" ? Sigmoid(scores) : scores;
  return {Label(n, Cast(Squeeze(scores > 0, {1}), DType::kInt64)),
          Transformed(n, Concat({1 - second, second}, 1), /*is_lone=*/true)};
}

Value NewFloats(const NodeView& n, const char* attribute, Ints dims) {
  Contents elements;
  for (const float number : n.FloatList(attribute))
    elements.push_back(RealElement(number, DType::kFloat32));
  elements.resize(ElementCount(dims).value_or(0));
  return n.builder().arena()->NewWeight(MakeTensor(DType::kFloat32, std::move(dims), elements),
                                        attribute);
}

// The kernel of each sample with each of `count` support vectors.
Value KernelValues(const NodeView& n, int64_t count, NodeCheck& check) {
  const std::vector<float> flat = n.FloatList("support_vectors");
  const std::string kernel = n.String("kernel_type", "LINEAR");
  const std::vector<float> parameters = n.FloatList("kernel_params");
  check.OneOf("kernel_type", {"LINEAR", "POLY", "RBF", "SIGMOID"})
      .That(kernel == "LINEAR" || parameters.size() == 3, "its kernel_params must be 3 numbers")
      .That(!flat.empty() && MayDivide(count, std::ssize(flat)),
            Text("its support_vectors must be ", Count(count, "row"), " of equal length"));
  if (check.failed()) return check.Refusal()[0];
  const int64_t features = std::ssize(flat) / count;
  Value x = Samples(n, features);
  Value vectors = Transpose(Reshape(ConstantList(n.builder(), flat), {count, features}), {1, 0});
  if (kernel == "LINEAR") return MatMul(x, vectors);
  const double gamma = parameters[0];
  if (kernel == "RBF") {
    // In float32, the three terms of a small distance between long vectors would cancel.
    x = Cast(x, DType::kFloat64);
    vectors = Cast(vectors, DType::kFloat64);
    const Value distances =
        ReduceSum(x * x, {1}) + ReduceSum(vectors * vectors, {0}) - 2 * MatMul(x, vectors);
    return Exp(Cast(distances, DType::kFloat32) * -gamma);
  }
  const Value affine = MatMul(x, vectors) * gamma + double{parameters[1]};
  return kernel == "POLY" ? Pow(affine, double{parameters[2]}) : Tanh(affine);
}

Values SvmRegressor(const NodeView& n) {
  const std::vector<float> coefficients = n.FloatList("coefficients");
  const std::vector<float> rho = n.FloatList("rho");
  const int64_t supports = n.Int("n_supports");
  NodeCheck check = CheckPredictor(n);
  check.That(!coefficients.empty() && !rho.empty(), "it needs coefficients and rho")
      .That(n.String("post_transform", "NONE") == "NONE", "its post_transform must be NONE");
  if (check.failed()) return check.Refusal();
  const Value terms =
      supports > 0 ? KernelValues(n, supports, check) : Samples(n, std::ssize(coefficients));
  const Value y =
      MatMul(terms, Unsqueeze(ConstantList(n.builder(), coefficients), {1})) + double{rho[0]};
  return {n.Int("one_class") != 0 ? Cast(y > 0, DType::kFloat32) * 2 - 1 : y};
}

// One machine for each pair of classes. Each votes for the first of its pair if its score is
// positive, and else for the second.
Values SvmClassifier(const NodeView& n) {
  constexpr int64_t kMostWeights = int64_t{1} << 22;
  const std::vector<float> coefficients = n.FloatList("coefficients");
  const Ints counts = n.IntList("vectors_per_class");
  const int64_t classes = LabelCount(n);
  const int64_t pairs = classes * (classes - 1) / 2;
  Ints owners;  // The class of each support vector.
  for (int64_t i = 0; i < std::ssize(counts) && owners.size() <= coefficients.size(); ++i)
    owners.insert(owners.end(), std::clamp<int64_t>(counts[i], 0, std::ssize(coefficients) + 1), i);
  const int64_t supports = std::ssize(owners);
  NodeCheck check = CheckPredictor(n);
  check.That(n.FloatList("prob_a").empty(), "its probabilities by prob_a are not supported")
      .That(classes > 2 || n.String("post_transform", "NONE") == "NONE",
            "with two classes, its post_transform must be NONE")
      .That(classes > 1 && std::ssize(counts) == classes && supports > 0 &&
                std::ssize(coefficients) == (classes - 1) * supports &&
                std::ssize(n.FloatList("rho")) == pairs,
            "it needs support vectors, with coefficients and a rho for each pair of classes")
      .That(pairs <= kMostWeights / std::max<int64_t>(supports + classes, 1),
            "it has too many classes and support vectors");
  if (check.failed()) return check.Refusal();

  std::vector<double> weights(supports * pairs);
  std::vector<double> swings(pairs * classes);  // What a positive score changes in the votes.
  std::vector<float> base_votes(classes);
  for (int64_t first = 0, pair = 0; first < classes; ++first) {
    for (int64_t second = first + 1; second < classes; ++second, ++pair) {
      for (int64_t i = 0; i < supports; ++i) {
        if (owners[i] != first && owners[i] != second) continue;
        const int64_t row = owners[i] == first ? second - 1 : first;
        weights[i * pairs + pair] = coefficients[row * supports + i];
      }
      swings[pair * classes + first] = 1;
      swings[pair * classes + second] = -1;
      ++base_votes[second];
    }
  }
  const Builder builder = n.builder();
  const Value scores = MatMul(KernelValues(n, supports, check),
                              builder.Constant(weights, {supports, pairs}, DType::kFloat32)) +
                       ConstantList(builder, n.FloatList("rho"));
  const Value votes = MatMul(Cast(scores > 0, DType::kFloat32),
                             builder.Constant(swings, {pairs, classes}, DType::kFloat32)) +
                      ConstantList(builder, base_votes);
  return {Label(n, BestClass(votes)),
          classes == 2 ? Concat({-scores, scores}, 1) : Transformed(n, scores, false)};
}

// scikit-learn's converter writes the one score of a binary classifier as -score and score.
bool HasMirroredRows(const NodeView& n) {
  const auto is_mirrored = [&n](const char* attribute) {
    const std::vector<float> values = n.FloatList(attribute);
    const auto middle = values.begin() + std::ssize(values) / 2;
    return std::equal(values.begin(), middle, middle, values.end(),
                      [](float a, float b) { return a == -b; });
  };
  return n.op_type() == "LinearClassifier" && is_mirrored("coefficients") &&
         is_mirrored("intercepts");
}

}  // namespace

bool IsLinearModel(const Node& node) {
  return node.domain == kMlDomain &&
         (node.op_type == "LinearClassifier" || node.op_type == "LinearRegressor");
}

Values LinearWeights(const NodeView& n) {
  const int64_t coefficients = std::ssize(n.FloatList("coefficients"));
  const int64_t intercepts = std::ssize(n.FloatList("intercepts"));
  const int64_t labels = LabelCount(n);
  const bool classifies = n.op_type() == "LinearClassifier";
  const int64_t scores = !classifies ? n.Int("targets", 1) : intercepts > 0 ? intercepts : labels;
  NodeCheck check = CheckPredictor(n);
  check
      .That(!classifies || labels == std::max<int64_t>(scores, 2),
            Text("it has ", Count(labels, "label"), " for ", Count(scores, "score")))
      .That(coefficients > 0 && MayDivide(scores, coefficients),
            Text("it has ", Count(coefficients, "coefficient"), " for ", Count(scores, "score")));
  if (check.failed()) return check.Refusal();
  // With fewer features than coefficients for them, onnxruntime reads only the leading ones.
  const int64_t features = n.x().dim(-1).constant().value_or(coefficients / scores);
  check.That(features <= coefficients / scores,
             Text("it has coefficients for ", Count(coefficients / scores, "feature"),
                  ", but gets ", Describe(n.x())));
  if (check.failed()) return check.Refusal();
  Values weights = {NewFloats(n, "coefficients", {scores, features})};
  if (intercepts == scores) weights.push_back(NewFloats(n, "intercepts", {scores}));
  return weights;
}

Values LinearModel(const NodeView& n, const Values& weights) {
  if (AnyPoisoned(weights)) return weights;
  Operands inputs = {Samples(n, SizeOf(weights[0], 1))};
  inputs.insert(inputs.end(), weights.begin(), weights.end());
  Value scores = Op("Gemm", inputs, {{"transB", 1}});
  if (scores.dim(1).Is(2) && HasMirroredRows(n)) {
    // In this form the two rows get opposite gradients, so they stay each other's negatives.
    const Value second = (Slice(scores, 1, 1, 2) - Slice(scores, 1, 0, 1)) / 2;
    scores = Concat({-second, second}, 1);
  }
  if (n.op_type() == "LinearClassifier") return Classified(n, scores);
  return {Transformed(n, scores, scores.dim(1).Is(1))};
}

void AddMlPredictorExpansions(Expansions& table) {
  table[{kMlDomain, "LinearClassifier"}] = table[{kMlDomain, "LinearRegressor"}] =
      [](const NodeView& n) { return LinearModel(n, LinearWeights(n)); };
  table[{kMlDomain, "SVMRegressor"}] = SvmRegressor;
  table[{kMlDomain, "SVMClassifier"}] = SvmClassifier;
}

}  // namespace onnxgrad
