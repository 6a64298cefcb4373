#include "parameters/export_losses.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/patterns.h"

namespace onnxgrad {
namespace {

using Phrases = std::vector<std::string>;

std::string Some(Phrases phrases) {
  constexpr size_t kMost = 8;
  const size_t rest = phrases.size() - std::min(phrases.size(), kMost);
  phrases.resize(phrases.size() - rest);
  return Text(absl::StrJoin(phrases, ", "), rest == 0 ? "" : Text(" and ", rest, " more"));
}

// Arguments that name all these tensors: a long list as globs.
std::string ArgumentsFor(const Phrases& names) {
  constexpr size_t kMostNames = 12;
  std::string text;
  for (const NameGroup& group : GroupNames(names)) {
    if (names.size() > kMostNames && group.members.size() > 1) {
      text += Text(" ", QuoteArgument(group.pattern));
      continue;
    }
    for (const size_t member : group.members) text += Text(" ", QuoteArgument(names[member]));
  }
  return text;
}

bool IsListed(const Selection& selection, const std::string& name, const char* except = "") {
  return std::ranges::any_of(selection.patterns, [&](const std::string& pattern) {
    return pattern != except && (pattern == name || MatchesGlob(pattern, name));
  });
}

// Parameters that no initializer holds.
absl::Status CheckAbsent(const ExportRecord& record, const Selections& selections,
                         bool by_default) {
  Phrases asked;
  for (const auto& [name, absence] : record.absent) {
    // In eval mode a BatchNorm is a fixed map, and its folded layer a fair stand-in for both.
    const bool is_asked = absence.is_stood_in_for
                              ? IsListed(selections.trainable, name, /*except=*/"*")
                              : by_default || IsListed(selections.trainable, name);
    if (absence.was_used && is_asked && !IsListed(selections.frozen, name)) asked.push_back(name);
  }
  if (asked.empty()) return absl::OkStatus();
  return Refusal(
      "training cannot follow the module that was exported:", record.ExplainAbsence(asked[0]),
      " Or train the rest: give `--frozen", ArgumentsFor(asked), "`.");
}

// Results that would train in the place of the parameters that they were computed from.
absl::Status CheckComputed(const ExportRecord& record, const Selections& selections,
                           const Values& trainable) {
  Phrases labels;
  Phrases results;
  for (const Value tensor : trainable) {
    const std::string& name = tensor.def()->name;
    if (record.Of(tensor).kind != Provenance::Kind::kComputed ||
        std::ranges::count(selections.trainable.patterns, name) > 0)
      continue;
    labels.push_back(record.Label(tensor));
    results.push_back(name);
  }
  if (results.empty()) return absl::OkStatus();
  std::string arguments;
  for (const std::string& name : results) arguments += Text(" ", QuoteArgument(name));
  return Refusal("the export computed ", Some(labels),
                 " from parameters, and a step on such a result is no step on the parameter. ",
                 record.how_not_to_fold, " Or train the rest: give `--frozen", arguments,
                 "`. To train the results themselves, add those names to `--requires-grad`.");
}

absl::Status CheckCacheBranch(const ExportRecord& record, const Values& trainable) {
  for (const Value tensor : trainable) {
    const Value weight = record.Of(tensor).adapted ? record.Of(tensor).adapted : tensor;
    const auto copy = record.repairs.unpaired.find(weight.def()->name);
    if (copy == record.repairs.unpaired.end()) continue;
    return Refusal("the decoder's branch with a cache does not read ", record.Label(weight),
                   ", but weights of its own with other numbers, such as ", Quote(copy->second),
                   ". Only the first token would come from the tuned model. Start from a decoder "
                   "that is not merged, or leave that weight out.");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckExportLosses(const ExportRecord& record, const Selections& selections,
                               const Values& trainable, bool by_default,
                               std::vector<std::string>& warnings) {
  Faults faults;
  faults.Add(CheckAbsent(record, selections, by_default));
  faults.Add(CheckComputed(record, selections, trainable));
  faults.Add(CheckCacheBranch(record, trainable));
  RETURN_IF_ERROR(faults.status());

  std::map<Provenance::Kind, Phrases> of_kind;
  for (const Value tensor : trainable)
    of_kind[record.Of(tensor).kind].push_back(record.Label(tensor));
  if (const Phrases& folded = of_kind[Provenance::Kind::kWithBatchNorm]; !folded.empty()) {
    warnings.push_back(Text("the export folded BatchNorm layers into ", Some(folded),
                            ", so training has neither their parameters nor their statistics. ",
                            record.how_to_keep_batch_norm));
  }
  if (const Phrases& unknown = of_kind[Provenance::Kind::kUnknown];
      by_default && !unknown.empty()) {
    warnings.push_back(Text("tensors of unknown origin will train: ", Some(unknown),
                            ". The export may have folded them from buffers or constants; name any "
                            "such with `--frozen`. ",
                            record.how_not_to_fold));
  }
  return absl::OkStatus();
}

}  // namespace onnxgrad
