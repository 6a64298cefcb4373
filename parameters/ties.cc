#include "parameters/ties.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "base/matrix.h"
#include "parameters/names.h"
#include "parameters/tensor_values.h"

namespace onnxgrad {
namespace {

// The shape and a few scattered elements of a matrix or of its transpose, which tell trained or
// random matrices apart. "" if they are all equal, since then they tell nothing.
std::string SampleOf(const Tensor& matrix, bool transposed) {
  constexpr int64_t kSamples = 12;
  const int64_t rows = matrix.dims[transposed ? 1 : 0];
  const int64_t columns = matrix.dims[transposed ? 0 : 1];
  const int64_t width = BitWidth(matrix.dtype) / 8;
  std::vector<std::string> samples;
  for (int64_t i = 0; i < kSamples && matrix.data.size() > 0; ++i) {
    const int64_t row = i * (rows - 1) / (kSamples - 1);
    const int64_t column = (i * 7919 + 1) % columns;
    const int64_t index = transposed ? column * rows + row : row * columns + column;
    samples.push_back(matrix.data.Sub(index * width, width).Read().value_or(""));
  }
  if (std::ranges::adjacent_find(samples, std::not_equal_to()) == samples.end()) return "";
  return Text(rows, "x", columns, " ", absl::StrJoin(samples, ""));
}

// Whether the export stored the matrix transposed, or at least folded something into it.
bool IsFoldedMatrix(Value weight, const ExportRecord& record) {
  const Provenance& provenance = record.Of(weight);
  return weight.rank() == 2 &&
         (provenance.transposed ||
          (provenance.names.empty() && IsNumberedName(WithoutToolSuffixes(weight.def()->name))));
}

// "layers..fc.weight" for "layers.3.fc.weight". A layer's own number, as in "mlp.2.weight", stays.
std::string WithoutBlockNumbers(const std::string& name) {
  std::vector<std::string> parts = absl::StrSplit(name, '.');
  for (size_t i = 0; i + 2 < parts.size(); ++i) {
    if (std::ranges::all_of(parts[i], absl::ascii_isdigit)) parts[i].clear();
  }
  return absl::StrJoin(parts, ".");
}

class TieFinder {
 public:
  TieFinder(const ImportedModel& model, const ExportRecord& record) : record_(record) {
    for (const Initializer& initializer : model.initializers) {
      const Value weight = initializer.value;
      if (!IsFloat(weight.dtype()) || initializer.is_fresh || record.Of(weight).adapted) continue;
      weights_.push_back(weight);
      by_name_.emplace(record.PreferredName(weight), weight);
    }
    std::ranges::stable_partition(weights_, [&](Value weight) {
      return !IsFoldedMatrix(weight, record) && !IsNumberedName(weight.def()->name) &&
             (!record.names_sources || record.OriginalName(weight).empty());
    });
    has_clones_ = std::ranges::any_of(record.repairs.made, [this](const WeightRepair& repair) {
      const auto copy = by_name_.find(repair.name);
      return repair.kind == WeightRepair::kSplit && !IsNumberedName(repair.name) &&
             copy != by_name_.end() && !IsUniform(*copy->second.def()->tensor);
    });
  }

  std::vector<TiedWeights> Run() const {
    const auto is_folded = [this](Value weight) { return IsFoldedMatrix(weight, record_); };
    const bool has_folded = std::ranges::any_of(weights_, is_folded);
    std::vector<TiedWeights> groups;
    absl::flat_hash_map<std::string, size_t> by_source;
    absl::flat_hash_map<std::string, std::vector<size_t>> by_sample;
    for (const Value weight : weights_) {
      const Provenance& provenance = record_.Of(weight);
      size_t group = groups.size();
      // The dynamo exporter says which parameter each tensor is made from.
      const bool is_traced = record_.names_sources && provenance.is_parameter.has_value();
      if (is_traced && provenance.kind == Provenance::Kind::kCopy)
        group = by_source.try_emplace(record_.PreferredName(weight), group).first->second;
      const std::string sample = has_folded && weight.rank() == 2
                                     ? SampleOf(*weight.def()->tensor, is_folded(weight))
                                     : "";
      if (!is_traced && is_folded(weight) && !sample.empty())
        group = Join(weight, by_sample[sample], groups).value_or(group);
      if (group == groups.size()) {
        groups.emplace_back();
        by_sample[sample].push_back(group);
      }
      groups[group].copies.push_back(weight);
    }
    std::erase_if(groups, [](const TiedWeights& group) { return group.copies.size() < 2; });
    return groups;
  }

 private:
  enum class Relation : uint8_t { kClones, kUnclear, kTied, kSameModule };

  // Of the groups with the same elements, the one that the folded weight belongs to.
  std::optional<size_t> Join(Value weight, const std::vector<size_t>& equal,
                             std::vector<TiedWeights>& groups) const {
    const auto relation = [&](size_t group) { return Relate(groups[group].copies[0], weight); };
    const auto best = std::ranges::max_element(equal, {}, relation);
    if (best == equal.end() || relation(*best) == Relation::kClones) return std::nullopt;
    groups[*best].is_certain &= relation(*best) != Relation::kUnclear;
    return *best;
  }

  Relation Relate(Value first, Value folded) const {
    const std::string one = record_.PreferredName(first);
    const std::string other = record_.PreferredName(folded);
    if (RepeatsModule(other, one)) return Relation::kSameModule;
    const auto bias = by_name_.find(JoinName(ModuleOf(one), "bias"));
    const auto other_bias = by_name_.find(JoinName(ModuleOf(other), "bias"));
    if (bias != by_name_.end() && other_bias != by_name_.end() && bias != other_bias) {
      const Tensor& elements = *bias->second.def()->tensor;
      if (!AreEqual(elements, *other_bias->second.def()->tensor)) return Relation::kTied;
      if (!IsUniform(elements)) return Relation::kClones;
    }
    if (WithoutBlockNumbers(one) == WithoutBlockNumbers(other)) return Relation::kClones;
    if (!IsFoldedMatrix(first, record_)) return Relation::kTied;  // As a head is to an embedding.
    return has_clones_ ? Relation::kClones : Relation::kUnclear;
  }

  const ExportRecord& record_;
  Values weights_;
  std::map<std::string, Value> by_name_;
  bool has_clones_ = false;  // Parameters with names of their own start with equal random numbers.
};

}  // namespace

std::vector<TiedWeights> FindTiedWeights(const ImportedModel& model, const ExportRecord& record) {
  return TieFinder(model, record).Run();
}

std::optional<WeightRepair> TieTo(Value source, Value copy, const ExportRecord& record) {
  WeightRepair tie{.kind = WeightRepair::kTie,
                   .name = copy.def()->name,
                   .source = source.def()->name,
                   .shape = copy.def()->tensor->dims};
  // A symmetric matrix fits both ways, so the likelier way comes first.
  const bool is_likely_transposed = IsFoldedMatrix(source, record) != IsFoldedMatrix(copy, record);
  for (const bool transposed : {is_likely_transposed, !is_likely_transposed}) {
    tie.transposed = transposed;
    const TensorPtr elements = TiedTensor(source.def()->tensor, tie);
    if (elements != nullptr && AreEqual(*elements, *copy.def()->tensor)) return tie;
  }
  return std::nullopt;
}

Value TiedValue(Value source, const WeightRepair& tie) {
  const Value turned = tie.transposed ? Transpose(source, {1, 0}) : source;
  return StaticDims(turned.type().shape) == tie.shape ? turned : Reshape(turned, {tie.shape});
}

TensorPtr TiedTensor(const TensorPtr& source, const WeightRepair& tie) {
  if (ElementCount(source->dims) != ElementCount(tie.shape) || !IsFloat(source->dtype) ||
      (tie.transposed && source->dims.size() != 2))
    return nullptr;
  Tensor copy = tie.transposed ? *TransposedTensor(source) : *source;
  copy.dims = tie.shape;
  return std::make_shared<const Tensor>(std::move(copy));
}

}  // namespace onnxgrad
