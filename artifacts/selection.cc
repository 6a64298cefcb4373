#include "artifacts/selection.h"

#include <algorithm>

#include "artifacts/patterns.h"

namespace onnxgrad {
namespace {

class Selector {
 public:
  Selector(const ImportedModel& model, const NonParameters& non_parameters)
      : model_(model), non_parameters_(non_parameters) {
    // Those of subgraphs are not among the main graph's names.
    for (const Initializer& weight : model.initializers)
      weights_.emplace(weight.value.def()->name, weight.value);
  }

  Value Find(const std::string& name) const {
    for (const auto* names : {&weights_, &model_.values}) {
      if (const auto found = names->find(name); found != names->end()) return found->second;
    }
    return {};
  }

  // Calls `unmatched` with a message for each entry that matches nothing.
  absl::StatusOr<Selection> Select(const char* option, const std::vector<std::string>& entries,
                                   bool needs_parameter,
                                   const std::function<void(std::string)>& unmatched) const {
    ASSIGN_OR_RETURN(const std::vector<std::string> patterns,
                     ReadPatterns(entries, [this](const std::string& name) {
                       return static_cast<bool>(Find(name));
                     }));
    Selection selection;
    size_t misses = 0;
    for (const std::string& pattern : patterns) {
      if (const Value value = Find(pattern)) {
        selection.named.push_back(value);
        continue;
      }
      Selection::Glob glob{.pattern = pattern};
      std::vector<std::string> passed_over;
      for (const Initializer& weight : model_.initializers) {
        const std::string& name = weight.value.def()->name;
        if (!MatchesGlob(pattern, name)) continue;
        if (IsFloat(weight.value.dtype()) && !non_parameters_.contains(weight.value.def())) {
          glob.matches.push_back(weight.value);
        } else {
          passed_over.push_back(name);
        }
      }
      if (!glob.matches.empty()) {
        selection.globs.push_back(std::move(glob));
      } else if (passed_over.empty()) {
        constexpr size_t kMostSuggestions = 25;
        unmatched(Text(option, ": ", Quote(pattern), " matches no initializer.",
                       ++misses <= kMostSuggestions ? Suggestion(pattern) : ""));
      } else if (needs_parameter) {
        unmatched(Text(option, ": ", Quote(pattern), " matches only ", QuoteAll(passed_over, 3),
                       ", which are no parameters. Give an exact name to train such a tensor."));
      }
    }
    return selection;
  }

 private:
  std::string Suggestion(const std::string& pattern) const {
    std::vector<std::string> names;
    for (const Initializer& weight : model_.initializers) {
      if (IsFloat(weight.value.dtype())) names.push_back(weight.value.def()->name);
    }
    if (std::string near = DidYouMean(pattern, names); !near.empty()) return near;
    return names.empty() ? " The model has no float initializer."
                         : Text(" The model has ", QuoteAll(names, 4),
                                "; --dry-run without this option lists its parameters.");
  }

  const ImportedModel& model_;
  const NonParameters& non_parameters_;
  absl::flat_hash_map<std::string, Value> weights_;
};

}  // namespace

ValueSet Selection::Matched() const {
  ValueSet matched;
  for (const Glob& glob : globs) {
    for (const Value value : glob.matches) matched.insert(value.def());
  }
  return matched;
}

absl::StatusOr<Selections> Select(const ImportedModel& model, const NonParameters& non_parameters,
                                  const Options& options, Faults& faults,
                                  std::vector<std::string>& warnings) {
  const Selector selector(model, non_parameters);
  const auto refuse = [&](const std::string& message) { faults.Add(UnknownName(message)); };
  const auto unknown_frozen = [&](std::string message) {
    options.allow_unknown_frozen ? warnings.push_back(std::move(message)) : refuse(message);
  };
  Selections selections;
  if (options.requires_grad) {
    ASSIGN_OR_RETURN(selections.trainable,
                     selector.Select("--requires-grad", *options.requires_grad, true, refuse));
    if (faults.empty() && selections.trainable.named.empty() &&
        selections.trainable.globs.empty()) {
      return Refusal(
          "--requires-grad is an empty list, so there is nothing to train. Leave it out to train "
          "all parameters.");
    }
  }
  ASSIGN_OR_RETURN(selections.frozen,
                   selector.Select("--frozen", options.frozen, false, unknown_frozen));
  std::erase_if(selections.frozen.named, [&](Value value) {
    if (value.def()->tensor != nullptr) return false;
    unknown_frozen(Text("--frozen: ", Describe(value),
                        " is no initializer. To keep gradients from it, use --stop-gradient."));
    return true;
  });
  return selections;
}

}  // namespace onnxgrad
