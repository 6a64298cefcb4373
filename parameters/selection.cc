#include "parameters/selection.h"

#include <algorithm>

#include "base/patterns.h"
#include "passes/stop_gradient.h"

namespace onnxgrad {
namespace {

class Selector {
 public:
  Selector(const ImportedModel& model, const ExportRecord& record,
           const NonParameters& non_parameters)
      : model_(model), record_(record), non_parameters_(non_parameters) {
    // Those of subgraphs are not among the main graph's names.
    for (const Initializer& weight : model.initializers) {
      weights_.emplace(weight.value.def()->name, weight.value);
      for (const std::string& name : record.Of(weight.value).names)
        originals_[name].push_back(weight.value);
      for (const std::string& name : record.Of(weight.value).stored_names) {
        if (!non_parameters.contains(weight.value.def())) stored_as_[name].push_back(weight.value);
      }
    }
  }

  // The tensors with exactly this name. A name in the file wins over one from before the export.
  Values Find(const std::string& name) const {
    Values stored = stored_as_.contains(name) ? stored_as_.at(name) : Values();
    if (weights_.contains(name)) stored.push_back(weights_.at(name));
    if (!stored.empty()) return stored;
    if (const auto found = originals_.find(name); found != originals_.end()) return found->second;
    const auto found = model_.values.find(name);
    if (found == model_.values.end() || !found->second) return {};
    return {found->second};
  }

  // Calls `unmatched` with a message for each entry that matches nothing.
  absl::StatusOr<Selection> Select(const char* option, const std::vector<std::string>& entries,
                                   bool needs_parameter,
                                   const std::function<void(std::string)>& unmatched) const {
    ASSIGN_OR_RETURN(
        const std::vector<std::string> patterns,
        ReadPatterns(entries, [this](const std::string& name) { return !Find(name).empty(); }));
    Selection selection{.patterns = patterns};
    size_t misses = 0;
    for (const std::string& pattern : patterns) {
      if (const Values values = Find(pattern); !values.empty()) {
        selection.named.insert(selection.named.end(), values.begin(), values.end());
        continue;
      }
      Selection::Glob glob{.option = option, .pattern = pattern};
      std::vector<std::string> passed_over;
      for (const Initializer& weight : model_.initializers) {
        const std::string& name = weight.value.def()->name;
        if (!record_.Matches(weight.value, pattern)) continue;
        if (IsFloat(weight.value.dtype()) && !non_parameters_.contains(weight.value.def())) {
          glob.matches.push_back(weight.value);
        } else {
          passed_over.push_back(name);
        }
      }
      if (!glob.matches.empty()) {
        selection.globs.push_back(std::move(glob));
      } else if (!needs_parameter && MatchesAbsent(pattern)) {
        continue;  // Freezing is the way to do without such a parameter.
      } else if (passed_over.empty()) {
        constexpr size_t kMostSuggestions = 25;
        unmatched(Text(option, ": ", Quote(pattern), " matches no initializer.",
                       ++misses <= kMostSuggestions ? Suggestion(pattern) : ""));
      } else if (needs_parameter) {
        unmatched(Text(option, ": ", Quote(pattern), " matches only ", QuoteAll(passed_over, 3),
                       ", which are no parameters. Give an exact name to train a float tensor, or "
                       "adapt a quantized one with `--lora`."));
      }
    }
    return selection;
  }

 private:
  bool MatchesAbsent(const std::string& pattern) const {
    return std::ranges::any_of(record_.absent, [&](const auto& entry) {
      return entry.second.was_used && MatchesGlob(pattern, entry.first);
    });
  }

  std::string Suggestion(const std::string& pattern) const {
    const std::string absence = record_.ExplainAbsence(pattern);
    if (record_.absent.contains(pattern)) return absence;
    std::vector<std::string> names;
    for (const Initializer& weight : model_.initializers) {
      if (IsFloat(weight.value.dtype())) names.push_back(record_.PreferredName(weight.value));
    }
    if (std::string advice = DidYouMean(pattern, names) + absence; !advice.empty()) return advice;
    return names.empty() ? " The model has no float initializer."
                         : Text(" The model has ", QuoteAll(names, 4),
                                "; `--dry-run` without this option lists its parameters.");
  }

  const ImportedModel& model_;
  const ExportRecord& record_;
  const NonParameters& non_parameters_;
  absl::flat_hash_map<std::string, Value> weights_;
  absl::flat_hash_map<std::string, Values> originals_;
  absl::flat_hash_map<std::string, Values> stored_as_;
};

// Scripts for onnxblock sort all of a file's initializers into the two lists. Such lists cannot
// know what a repair adds, so each added tensor goes where the initializer that it stems from is.
void ListRepairedWeights(const ImportedModel& model, const ExportRecord& record,
                         const NonParameters& non_parameters, Selections& selections) {
  const ValueSet trainable = SetOf(selections.trainable.named);
  const ValueSet frozen = SetOf(selections.frozen.named);
  ValueSet matched = selections.trainable.Matched();
  matched.merge(selections.frozen.Matched());
  Values added;
  for (const Initializer& initializer : model.initializers) {
    const Value weight = initializer.value;
    if (!IsFloat(weight.dtype()) || non_parameters.contains(weight.def()) ||
        trainable.contains(weight.def()) || frozen.contains(weight.def()) || initializer.is_fresh ||
        record.Of(weight).adapted)
      continue;
    if (!record.Of(weight).split_from) return;
    if (!matched.contains(weight.def())) added.push_back(weight);
  }
  // A list that has one of the new names was not made from the file.
  for (const Selection* selection : {&selections.trainable, &selections.frozen}) {
    for (const Value weight : selection->named) {
      const Provenance& provenance = record.Of(weight);
      if (provenance.split_from && provenance.stored_names.empty()) return;
    }
  }
  for (const Value weight : added) {
    const ValueDef* source = record.Of(weight).split_from.def();
    if (trainable.contains(source)) selections.trainable.named.push_back(weight);
    if (frozen.contains(source)) selections.frozen.named.push_back(weight);
  }
}

}  // namespace

ValueSet Selection::Matched() const {
  ValueSet matched;
  for (const Glob& glob : globs) {
    for (const Value value : glob.matches) matched.insert(value.def());
  }
  return matched;
}

absl::StatusOr<Selections> Select(const ImportedModel& model, const ExportRecord& record,
                                  const NonParameters& non_parameters, const Options& options,
                                  Leniency leniency, Faults& faults,
                                  std::vector<std::string>& warnings) {
  const Selector selector(model, record, non_parameters);
  const auto refuse = [&](const std::string& message) { faults.Add(UnknownName(message)); };
  const auto unknown_frozen = [&](std::string message) {
    leniency.unknown_frozen ? warnings.push_back(std::move(message)) : refuse(message);
  };
  Selections selections;
  if (options.requires_grad) {
    ASSIGN_OR_RETURN(selections.trainable,
                     selector.Select("`--requires-grad`", *options.requires_grad, true, refuse));
    if (!leniency.no_parameters && faults.empty() && options.lora.empty() &&
        std::ranges::none_of(model.initializers, &Initializer::is_fresh) &&
        selections.trainable.named.empty() && selections.trainable.globs.empty()) {
      return Refusal(
          "`--requires-grad` is an empty list, so there is nothing to train. Leave it out to train "
          "all parameters.");
    }
  }
  ASSIGN_OR_RETURN(selections.frozen,
                   selector.Select("`--frozen`", options.frozen, false, unknown_frozen));
  std::erase_if(selections.frozen.named, [&](Value value) {
    if (value.def()->tensor != nullptr) return false;
    unknown_frozen(Text("`--frozen`: ", Describe(value),
                        " is no initializer. To keep gradients from it, use `--stop-gradient`."));
    return true;
  });
  if (options.requires_grad) ListRepairedWeights(model, record, non_parameters, selections);
  return selections;
}

std::vector<std::string> TensorsToStop(const ImportedModel& model, const ExportRecord& record,
                                       const Options& options) {
  std::vector<std::string> tensors;
  for (const std::string& entry : options.stop_gradient) {
    std::vector<std::string> names = model.values.contains(entry) || entry.empty()
                                         ? std::vector{entry}
                                         : NamesToStop(entry, model);
    const bool is_in_file = !names.empty();
    for (const Initializer& weight : model.initializers) {
      if (!is_in_file && record.IsCalled(weight.value, entry))
        names.push_back(weight.value.def()->name);
    }
    if (names.empty()) names.push_back(entry);
    std::ranges::move(names, std::back_inserter(tensors));
  }
  return tensors;
}

}  // namespace onnxgrad
