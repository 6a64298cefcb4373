#include "parameters/adapters/choose.h"

#include <algorithm>

#include "base/patterns.h"

namespace onnxgrad {
namespace {

// A weight that can take an adapter.
struct Candidate {
  WeightProduct product;  // Its first use.
  bool is_parameter = false;
  std::vector<std::string> step_names;  // Of what is made of it on the way to its products.

  Value weight() const { return product.operand.weight; }
};

// In the order of the initializers, which those of Constant nodes follow.
std::vector<Candidate> FindCandidates(const ImportedModel& model, const ExportRecord& record,
                                      const Values& roots) {
  absl::flat_hash_map<const ValueDef*, Candidate> by_weight;
  for (const Node* node : AllNodes(roots)) {
    const std::optional<WeightProduct> product = AsWeightProduct(*node);
    if (!product || product->input_size <= 0 || product->output_size <= 0) continue;
    Candidate& candidate =
        by_weight.try_emplace(product->operand.weight.def(), Candidate{*product}).first->second;
    for (const Value step : product->operand.steps)
      candidate.step_names.push_back(step.def()->name);
  }
  std::vector<Candidate> candidates;
  const auto add = [&](Value weight, bool is_parameter) {
    if (const auto entry = by_weight.extract(weight.def()))
      candidates.emplace_back(entry.mapped()).is_parameter = is_parameter;
  };
  for (const Initializer& weight : model.initializers)
    add(weight.value, record.Of(weight.value).is_parameter != false);
  for (const Value constant : model.constants) add(constant, false);
  return candidates;
}

class Matcher {
 public:
  Matcher(const ImportedModel& model, const ExportRecord& record,
          const std::vector<Candidate>& candidates)
      : model_(model), record_(record), candidates_(candidates) {}

  // Indices of candidates. As in the other lists, a glob passes over what is no parameter.
  absl::StatusOr<std::vector<size_t>> Match(const std::string& pattern) const {
    std::vector<size_t> named;
    std::vector<size_t> matched;
    for (size_t i = 0; i < candidates_.size(); ++i) {
      const Candidate& candidate = candidates_[i];
      if (record_.IsCalled(candidate.weight(), pattern) ||
          std::ranges::count(candidate.step_names, pattern) > 0) {
        named.push_back(i);
      } else if (candidate.is_parameter && record_.Matches(candidate.weight(), pattern)) {
        matched.push_back(i);
      }
    }
    if (named.empty() && matched.empty()) return Unmatched(pattern);
    return named.empty() ? matched : named;
  }

 private:
  absl::Status Unmatched(const std::string& pattern) const {
    std::vector<std::string> others;
    for (const Initializer& weight : model_.initializers) {
      if (record_.Matches(weight.value, pattern)) others.push_back(weight.value.def()->name);
    }
    std::vector<std::string> names;
    for (const Candidate& candidate : candidates_)
      names.push_back(record_.PreferredName(candidate.weight()));
    const std::string glob = Text("*", pattern, "*");
    const auto is_inside = [&](const std::string& name) { return MatchesGlob(glob, name); };
    std::string advice = std::ranges::any_of(names, is_inside)
                             ? Text(" A pattern covers a whole name: try ", Quote(glob), ".")
                             : record_.ExplainAbsence(pattern) + DidYouMean(pattern, names);
    advice += names.empty() ? " The model has no such weight."
                            : Text(" The model has ", QuoteAll(names, 4), ".");
    return UnknownName("--lora: ", Quote(pattern), " matches no weight matrix of a MatMul or Gemm",
                       others.empty() ? "" : Text(", only ", QuoteAll(others, 3)), ".", advice);
  }

  const ImportedModel& model_;
  const ExportRecord& record_;
  const std::vector<Candidate>& candidates_;
};

// Makes a matrix of an adapter one of the model's initializers.
absl::Status Enrol(Value matrix, Value weight, const char* suffix, ImportedModel& model,
                   ExportRecord& record) {
  const std::string& name = matrix.def()->name;
  if (!model.values.emplace(name, matrix).second) {
    return Refusal("--lora: the model has a tensor ", Quote(name),
                   " already. If that is an adapter, train it with --requires-grad; if not, "
                   "rename it.");
  }
  if (!ByteSize(matrix.dtype(), matrix.def()->tensor->dims))
    return OverLimit("--lora: the adapter ", Describe(matrix), " is too large.");
  model.initializers.push_back({matrix});
  Provenance provenance{.is_parameter = true, .adapted = weight};
  if (const std::string original = record.OriginalName(weight); !original.empty())
    provenance.names = {original + suffix};
  record.weights[matrix.def()] = std::move(provenance);
  return absl::OkStatus();
}

// Every value that an option may name.
std::vector<Value*> NamedValues(ImportedModel& model) {
  std::vector<Value*> values;
  for (Port& output : model.outputs) values.push_back(&output.value);
  for (const std::string& name : model.names()) values.push_back(&model.values.at(name));
  return values;
}

Values Current(const std::vector<Value*>& places) {
  Values values;
  for (const Value* place : places) values.push_back(*place);
  return values;
}

}  // namespace

AdapterSettings AdapterSettingsFrom(const Options& options) {
  const AdapterSettings defaults;
  return {.rank = options.lora_rank.value_or(defaults.rank),
          .alpha = options.lora_alpha.value_or(defaults.alpha),
          .seed = options.seed.value_or(defaults.seed)};
}

absl::StatusOr<std::vector<Selection::Glob>> AdaptModel(Arena& arena, ImportedModel& model,
                                                        ExportRecord& record,
                                                        const Options& options,
                                                        const std::vector<std::string>& stopped) {
  std::vector<Selection::Glob> globs;
  if (options.lora.empty()) return globs;
  const auto is_name = [&](const std::string& name) { return model.values.contains(name); };
  ASSIGN_OR_RETURN(const std::vector<std::string> patterns, ReadPatterns(options.lora, is_name));
  if (patterns.empty()) return Refusal("--lora is an empty list. Name the weights to adapt.");

  const std::vector<Candidate> candidates =
      FindCandidates(model, record, Current(NamedValues(model)));
  const Matcher matcher(model, record, candidates);
  std::map<size_t, std::vector<size_t>> globs_of_candidate;
  Faults faults;
  for (const std::string& pattern : patterns) {
    const absl::StatusOr<std::vector<size_t>> matches = matcher.Match(pattern);
    faults.Add(matches.status());
    for (const size_t index : matches.value_or(std::vector<size_t>()))
      globs_of_candidate[index].push_back(globs.size());
    globs.push_back({.option = "--lora", .pattern = pattern});
  }
  RETURN_IF_ERROR(faults.status());

  const AdapterSettings settings = AdapterSettingsFrom(options);
  std::vector<Adapter> adapters;
  for (const auto& [index, matching_globs] : globs_of_candidate) {
    const Value weight = candidates[index].weight();
    // By the original name, so that two exports of one module start alike.
    const Adapter& adapter = adapters.emplace_back(
        MakeAdapter(candidates[index].product, record.PreferredName(weight), settings));
    RETURN_IF_ERROR(Enrol(adapter.a, weight, kAdapterASuffix, model, record));
    RETURN_IF_ERROR(Enrol(adapter.b, weight, kAdapterBSuffix, model, record));
    for (const size_t glob : matching_globs)
      globs[glob].matches.insert(globs[glob].matches.end(), {adapter.a, adapter.b});
  }

  const std::vector<Value*> places = NamedValues(model);
  const Values adapted = AddAdapters(arena, Current(places), adapters, settings, stopped);
  for (size_t i = 0; i < places.size(); ++i) *places[i] = adapted[i];
  RETURN_IF_ERROR(arena.faults().status());
  return globs;
}

}  // namespace onnxgrad
