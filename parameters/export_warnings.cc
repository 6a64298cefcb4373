#include "parameters/export_warnings.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "base/dtype.h"
#include "parameters/names.h"

namespace onnxgrad {
namespace {

using Kind = Provenance::Kind;
using Phrases = std::vector<std::string>;

std::string Some(Phrases phrases, const char* separator = ", ") {
  constexpr size_t kMost = 8;
  const size_t rest = phrases.size() - std::min(phrases.size(), kMost);
  phrases.resize(phrases.size() - rest);
  return Text(absl::StrJoin(phrases, separator), rest == 0 ? "" : Text(" and ", rest, " more"));
}

// The shape and a few scattered elements of a matrix or of its transpose, which tell trained or
// random matrices apart. "" if they are all equal, since then they tell nothing.
std::string Fingerprint(const Tensor& matrix, bool transposed) {
  constexpr int64_t kSamples = 12;
  const int64_t rows = matrix.dims[transposed ? 1 : 0];
  const int64_t columns = matrix.dims[transposed ? 0 : 1];
  const int64_t width = BitWidth(matrix.dtype) / 8;
  Phrases samples;
  for (int64_t i = 0; i < kSamples && matrix.data.size() > 0; ++i) {
    const int64_t row = i * (rows - 1) / (kSamples - 1);
    const int64_t column = (i * 7919 + 1) % columns;
    const int64_t index = transposed ? column * rows + row : row * columns + column;
    samples.push_back(matrix.data.Sub(index * width, width).Read().value_or(""));
  }
  if (std::ranges::adjacent_find(samples, std::not_equal_to()) == samples.end()) return "";
  return Text(rows, "x", columns, " ", absl::StrJoin(samples, ""));
}

// Groups of matrices that were one parameter. Folding the transposition in one of its uses leaves
// a transposed copy beside it.
std::vector<Values> SplitWeights(const ImportedModel& model, const ExportRecord& record) {
  const auto is_folded = [&](Value weight) {
    return IsNumberedName(weight.def()->name) || record.Of(weight).transposed;
  };
  Values matrices;
  for (const Initializer& initializer : model.initializers) {
    if (IsFloat(initializer.value.dtype()) && initializer.value.rank() == 2)
      matrices.push_back(initializer.value);
  }
  if (std::ranges::none_of(matrices, is_folded)) return {};

  std::vector<Values> groups;
  absl::flat_hash_map<std::string, size_t> group_of;
  for (const Value matrix : matrices) {
    std::string key = Fingerprint(*matrix.def()->tensor, is_folded(matrix));
    // Large matrices that merely start out equal have different sources.
    if (record.names_sources) key += record.PreferredName(matrix);
    if (key.empty()) continue;
    const auto [entry, is_new] = group_of.emplace(key, groups.size());
    (is_new ? groups.emplace_back() : groups[entry->second]).push_back(matrix);
  }
  std::erase_if(groups, [&](const Values& group) {
    return group.size() < 2 || std::ranges::none_of(group, is_folded);
  });
  return groups;
}

}  // namespace

void WarnOfExportChanges(const ImportedModel& model, const ExportRecord& record,
                         const Values& trainable, bool by_default,
                         std::vector<std::string>& warnings) {
  const auto warn = [&](const Phrases& subjects, const auto&... parts) {
    if (!subjects.empty()) warnings.push_back(Text(parts...));
  };
  ValueSet trains;
  ValueSet changes;  // Directly, or through an adapter.
  std::map<Kind, Phrases> of_kind;
  Phrases merged;
  for (const Value tensor : trainable) {
    trains.insert(tensor.def());
    of_kind[record.Of(tensor).kind].push_back(record.Label(tensor));
    const Value weight = record.Of(tensor).adapted ? record.Of(tensor).adapted : tensor;
    if (changes.insert(weight.def()).second && !record.Of(weight).merged.empty()) {
      merged.push_back(
          Text(record.Label(weight), " also stands for ", QuoteAll(record.Of(weight).merged, 3)));
    }
  }
  warn(merged, "the export merged equal initializers, so they train as one shared tensor: ",
       Some(merged, "; "), ". ", record.how_to_keep_apart);

  Phrases split;
  for (const Values& group : SplitWeights(model, record)) {
    if (std::ranges::none_of(group, [&](Value weight) { return trains.contains(weight.def()); }))
      continue;
    Phrases labels;
    for (const Value weight : group) {
      labels.push_back(record.Label(weight) + (trains.contains(weight.def()) ? "" : " [frozen]"));
    }
    split.push_back(Some(labels, " and "));
  }
  warn(split, "the export split a tied weight into copies, which training moves apart: ",
       Some(split, "; "), ". ", record.how_not_to_fold);

  const Phrases& folded = of_kind[Kind::kWithBatchNorm];
  warn(folded, "the export folded BatchNorm layers into ", Some(folded),
       ", so training has neither their parameters nor their statistics. ",
       record.how_to_keep_batch_norm);
  const Phrases& computed = of_kind[Kind::kComputed];
  warn(computed, "the export computed ", Some(computed),
       " from parameters, and these results train in their place. ", record.how_not_to_fold);
  if (!by_default) return;

  const Phrases& unknown = of_kind[Kind::kUnknown];
  warn(unknown, "tensors of unknown origin will train: ", Some(unknown),
       ". The export may have folded them from buffers or constants; name any such with --frozen. ",
       record.how_not_to_fold);
  warn(record.dropped, "the export dropped the parameters ", QuoteAll(record.dropped, 4),
       ", as it does with a bias of zeros or a scale of ones, so they cannot train. ",
       record.how_not_to_fold);
}

}  // namespace onnxgrad
