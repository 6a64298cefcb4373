// The operators of ai.onnx.ml that prepare features. Where ONNX's text leaves room, they compute
// what onnxruntime does.

#include <algorithm>
#include <cmath>
#include <set>

#include "blocks/expansions/constants.h"
#include "blocks/expansions/expansions.h"
#include "blocks/expansions/node_check.h"
#include "blocks/indexing.h"
#include "ir/graph.h"
#include "shape/ml_domain.h"

namespace onnxgrad {
namespace {

// A list of one number for all features, or of one for each, so that it broadcasts to the input.
Value ByFeature(const NodeView& n, Value list) {
  if (list.dim(0).Is(1)) return AsScalar(list);
  NodeCheck check(n);
  // onnxruntime counts the features along axis 1, but applies their numbers along the last.
  check
      .That(!Differ(list.dim(0), n.x().dim(-1)) && !Differ(list.dim(0), n.x().dim(1)),
            Text("it has ", list.dim(0), " numbers for the features of ", Describe(n.x())))
      .That(!list.dim(0).Is(0), "its list of numbers is empty");
  return check.failed() ? check.Refusal()[0] : list;
}

Values Scaler(const NodeView& n) {
  const DType dtype = n.x().dtype() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  const auto numbers = [&](const char* name) {
    return Cast(ByFeature(n, ConstantList(n.builder(), n.FloatList(name))), dtype);
  };
  Value y = Cast(n.x(), dtype);
  if (n.has("offset")) y = y - numbers("offset");
  if (n.has("scale")) y = y * numbers("scale");
  return {Cast(y, DType::kFloat32)};
}

Values Imputer(const NodeView& n) {
  const Value x = n.x();
  const auto fill = [&](Value is_missing, const auto& list) {
    return Where(is_missing, Cast(ByFeature(n, ConstantList(n.builder(), list)), x.dtype()), x);
  };
  if (!IsFloat(x.dtype())) {
    return {fill(Equal(x, n.Int("replaced_value_int64")), n.IntList("imputed_value_int64s"))};
  }
  const double missing = n.Float("replaced_value_float");
  return {fill(std::isnan(missing) ? Op("IsNaN", {x}) : Equal(x, missing),
               n.FloatList("imputed_value_floats"))};
}

// A row whose norm is zero stays as it is. MAX is the largest element, not the largest magnitude.
Values Normalizer(const NodeView& n) {
  NodeCheck check(n);
  if (check.OneOf("norm", {"MAX", "L1", "L2"}).failed()) return check.Refusal();
  const std::string norm = n.String("norm", "MAX");
  const Value x = Cast(n.x(), DType::kFloat32);
  const Value total = norm == "MAX" ? Op("ReduceMax", {x, Ints{-1}})
                                    : Op("ReduceSum", {norm == "L1" ? Abs(x) : x * x, Ints{-1}});
  const Value divisor = Where(Equal(total, 0), 1, total);
  return {x / (norm == "L2" ? Sqrt(divisor) : divisor)};
}

Values ArrayFeatureExtractor(const NodeView& n) {
  const Value y = Gather(n.x(), Flat(n.x(1)), -1);
  return {n.x().rank() == 1 ? Unsqueeze(y, {0}) : y};
}

// Each input's rows are cut, or padded with zeros, to the width that the node gives for it.
Values FeatureVectorizer(const NodeView& n) {
  const Ints widths = n.IntList("inputdimensions");
  const Builder builder = n.builder();
  if (widths.size() != n.inputs().size())
    return {builder.Fail("its inputdimensions must have one entry for each input")};
  Values parts;
  for (size_t i = 0; i < widths.size(); ++i) {
    const Value x = Cast(n.x(i), DType::kFloat32);
    const Value rows = Op("Flatten", {x}, {{"axis", x.rank() > 1 ? 1 : 0}});
    parts.push_back(FitAxis(rows, builder.List({1}), builder.List({widths[i]})));
  }
  return {Concat(parts, 1)};
}

// Whether each element is each key, along a new last axis. Longer tables are better hashed.
template <typename Key>
Value Matches(const NodeView& n, Value x, const std::vector<Key>& keys) {
  constexpr size_t kMostKeys = 1024;
  const auto is_nan = [](Key key) { return std::isnan(key); };
  if (keys.empty() || keys.size() > kMostKeys || std::ranges::any_of(keys, is_nan) ||
      std::set(keys.begin(), keys.end()).size() < keys.size()) {
    return n.builder().Fail(Text("its keys must be up to ", kMostKeys, " distinct numbers"));
  }
  return Equal(Unsqueeze(x, {-1}), ConstantList(n.builder(), keys));
}

Values OneHotEncoder(const NodeView& n) {
  // Without `zeros`, an unknown category is an error, which no operator of ai.onnx raises.
  if (n.Int("zeros", 1) == 0) return {n.builder().Fail("its attribute 'zeros' must be 1")};
  return {
      Indicator(Matches(n, Cast(n.x(), DType::kInt64), n.IntList("cats_int64s")), DType::kFloat32)};
}

// The value at the place of the key that `matches` marks, or `otherwise`.
template <typename Element>
Value LookUp(Value matches, std::vector<Element> values, Element otherwise) {
  const Builder builder = matches.builder();
  if (AnyPoisoned({matches})) return matches;
  if (!matches.dim(-1).Is(std::ssize(values))) return builder.Fail("it needs a value for each key");
  const Value places = Iota(SizeOf(matches, -1)) + 1;
  values.insert(values.begin(), std::move(otherwise));
  return Gather(
      ConstantList(builder, values),
      Op("ReduceSum", {Indicator(matches, DType::kInt64) * places, Ints{-1}}, {{"keepdims", 0}}));
}

Values LabelEncoder(const NodeView& n) {
  if (n.has("default_tensor")) return {n.builder().Fail("its default must not be a tensor")};
  const Value matches = n.has("keys_floats") ? Matches(n, n.x(), n.FloatList("keys_floats"))
                                             : Matches(n, n.x(), n.IntList("keys_int64s"));
  if (n.has("values_strings"))
    return {LookUp(matches, n.StringList("values_strings"), n.String("default_string", "_Unused"))};
  if (n.has("values_floats")) {
    return {LookUp(matches, n.FloatList("values_floats"),
                   static_cast<float>(n.Float("default_float", -0.0)))};
  }
  return {LookUp(matches, n.IntList("values_int64s"), n.Int("default_int64", -1))};
}

Values CategoryMapper(const NodeView& n) {
  if (n.x().dtype() != DType::kInt64) return {n.builder().Fail("its input must be int64")};
  return {LookUp(Matches(n, n.x(), n.IntList("cats_int64s")), n.StringList("cats_strings"),
                 n.String("default_string", "_Unused"))};
}

}  // namespace

void AddMlFeatureExpansions(Expansions& table) {
  table[{kMlDomain, "Scaler"}] = Scaler;
  table[{kMlDomain, "Imputer"}] = Imputer;
  table[{kMlDomain, "Normalizer"}] = Normalizer;
  table[{kMlDomain, "ArrayFeatureExtractor"}] = ArrayFeatureExtractor;
  table[{kMlDomain, "FeatureVectorizer"}] = FeatureVectorizer;
  table[{kMlDomain, "OneHotEncoder"}] = OneHotEncoder;
  table[{kMlDomain, "LabelEncoder"}] = LabelEncoder;
  table[{kMlDomain, "CategoryMapper"}] = CategoryMapper;
  table[{kMlDomain, "Binarizer"}] = [](const NodeView& n) {
    const Value x = IsFloat(n.x().dtype()) ? n.x() : Cast(n.x(), DType::kFloat64);
    return Values{Indicator(x > n.Float("threshold"), n.x().dtype())};
  };
}

}  // namespace onnxgrad
