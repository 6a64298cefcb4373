// Operators through which no gradient passes.

#include "autograd/rules.h"
#include "shape/ml_domain.h"

namespace onnxgrad {

void AddDiscreteRules(Rules& rules) {
  // Flat wherever they are continuous.
  rules.AddWithoutDerivative({"Ceil", "Floor", "Hardmax", "Round", "Sign"});
  // Truth values, indices and counts.
  rules.AddWithoutDerivative({"And", "ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual",
                              "IsInf", "IsNaN", "Less", "LessOrEqual", "NonMaxSuppression",
                              "NonZero", "Not", "OptionalHasElement", "Or", "SequenceLength",
                              "Shape", "Size", "Xor"});
  // On bits, bytes and strings.
  rules.AddWithoutDerivative({"BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor",
                              "DequantizePacked", "ImageDecoder", "Pack", "RegexFullMatch",
                              "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer",
                              "Unpack"});
  // Made from sizes and settings alone.
  rules.AddWithoutDerivative({"BlackmanWindow", "Constant", "ConstantOfShape", "EyeLike",
                              "HammingWindow", "HannWindow", "MelWeightMatrix", "SequenceEmpty"});
  // Samples.
  rules.AddWithoutDerivative({"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike",
                              "RandomUniform", "RandomUniformLike"});
  // Look-ups, and trees, which are flat between their thresholds.
  for (const char* op_type : {"Binarizer", "CategoryMapper", "LabelEncoder", "OneHotEncoder",
                              "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"}) {
    rules.Add(kMlDomain, op_type, nullptr);
  }
  rules.Add(kInternalDomain, "StopGradient", nullptr);
}

}  // namespace onnxgrad
