// Shapes of the operators of ai.onnx.ml, as onnxruntime computes them. ONNX's inference serves
// those that it gets right, and gives the element types that depend on maps or on many attributes.

#include <algorithm>

#include "base/dim.h"
#include "base/dtype.h"
#include "shape/ml_domain.h"
#include "shape/rules.h"

namespace onnxgrad {
namespace {

// A list of features is one sample.
Dim SampleCount(Value x) { return x.has_rank() && x.rank() == 1 ? Dim(1) : x.dim(0); }

void FloatRows(Inference& n, const Dim& columns) {
  n.out() = TensorType(DType::kFloat32, Shape{SampleCount(n.x()), columns});
}

void LabelsAndScores(Inference& n, int64_t score_count) {
  const bool has_strings = !n.StringList("classlabels_strings").empty();
  n.out(0) = TensorType(has_strings ? DType::kString : DType::kInt64, Shape{SampleCount(n.x())});
  if (n.types().size() < 2) return;
  n.out(1) = TensorType(DType::kFloat32, Shape{SampleCount(n.x()), score_count});
}

void SvmClassifierShape(Inference& n) {
  const int64_t classes = LabelCount(n);
  const Ints vectors = n.IntList("vectors_per_class");
  const bool scores_pairs = std::ranges::any_of(vectors, [](int64_t count) { return count > 0; }) &&
                            n.FloatList("prob_a").empty();
  LabelsAndScores(n, scores_pairs ? std::max<int64_t>(classes * (classes - 1) / 2, 2) : classes);
}

void ArrayFeatureExtractorShape(Inference& n) {
  if (!n.HasRanks(1, 1)) return;
  Shape& shape = n.out().shape.emplace(n.x().shape());
  shape.back() = n.x(1).has_rank() ? Product(n.x(1).shape()) : Dim();
  if (shape.size() == 1) shape.insert(shape.begin(), 1);
}

void FeatureVectorizerShape(Inference& n) {
  Dim columns = 0;
  for (const int64_t width : n.IntList("inputdimensions")) columns = columns + width;
  FloatRows(n, columns);
}

void WithOnnxType(Inference& n, const std::optional<Shape>& shape) {
  InferWithOnnx(n);
  n.out().shape = shape;
}

}  // namespace

int64_t LabelCount(const NodeView& n) {
  return std::max({std::ssize(n.StringList("classlabels_strings")),
                   std::ssize(n.IntList("classlabels_ints")),
                   std::ssize(n.IntList("classlabels_int64s"))});
}

void AddMlShapes(ShapeRules& rules) {
  using N = Inference&;
  rules["ArrayFeatureExtractor"] = ArrayFeatureExtractorShape;
  rules["FeatureVectorizer"] = FeatureVectorizerShape;
  rules["Binarizer"] = rules["Imputer"] = [](N n) { n.out() = n.x().type(); };
  rules["Normalizer"] =
      rules["Scaler"] = [](N n) { n.out() = TensorType(DType::kFloat32, n.x().type().shape); };
  rules["CategoryMapper"] =
      rules["LabelEncoder"] = [](N n) { WithOnnxType(n, n.x().type().shape); };
  rules["CastMap"] = [](N n) {
    WithOnnxType(n, Shape{1, n.String("map_form") == "SPARSE" ? n.Int("max_map", 1) : Dim()});
  };
  rules["DictVectorizer"] = [](N n) {
    WithOnnxType(n, Shape{1, std::ssize(n.StringList("string_vocabulary")) +
                                 std::ssize(n.IntList("int64_vocabulary"))});
  };
  rules["LinearClassifier"] =
      rules["TreeEnsembleClassifier"] = [](N n) { LabelsAndScores(n, LabelCount(n)); };
  rules["SVMClassifier"] = SvmClassifierShape;
  rules["LinearRegressor"] = [](N n) { FloatRows(n, n.Int("targets", 1)); };
  rules["SVMRegressor"] = [](N n) { FloatRows(n, 1); };
  rules["TreeEnsembleRegressor"] = [](N n) {
    FloatRows(n, n.has("n_targets") ? n.Int("n_targets") : Dim());
  };
}

}  // namespace onnxgrad
