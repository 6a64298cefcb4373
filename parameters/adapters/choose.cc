#include "parameters/adapters/choose.h"

#include <algorithm>
#include <functional>
#include <set>

#include "base/patterns.h"
#include "parameters/names.h"

namespace onnxgrad {
namespace {

using Indices = std::vector<size_t>;

// The sites that a pattern finds.
struct Match {
  Indices sites;
  bool by_module = false;
};

class Matcher {
 public:
  Matcher(const ImportedModel& model, const ExportRecord& record,
          const std::vector<AdapterSite>& sites)
      : model_(model), record_(record), sites_(sites) {}

  // The weights of products come first, so that "*" means those wherever a model has any.
  absl::StatusOr<Match> Find(const std::string& pattern) const {
    if (pattern == kAllLinear) return AllLinear();
    const auto is_product = [](const AdapterSite& site) {
      return site.is_linear() && !site.is_part();
    };
    if (const Indices products = ByWeight(pattern, is_product); !products.empty())
      return Match{Narrowed(products, pattern)};
    Indices others = Where([&](const AdapterSite& site) { return HasModule(site, pattern); });
    for (const size_t i : ByWeight(pattern, std::not_fn(&AdapterSite::is_linear))) {
      if (!HasModule(sites_[i], pattern)) others.push_back(i);
    }
    if (others.empty()) return Unmatched(pattern);
    return Match{others, /*by_module=*/true};
  }

 private:
  using Test = std::function<bool(const AdapterSite&)>;

  Indices Where(const Test& holds) const {
    Indices found;
    for (size_t i = 0; i < sites_.size(); ++i) {
      if (holds(sites_[i])) found.push_back(i);
    }
    return found;
  }

  absl::StatusOr<Match> AllLinear() const {
    // In Transformers, the router of a mixture of experts is no linear layer.
    const Indices inner = Where([](const AdapterSite& site) {
      return site.is_inner_linear() && !site.module.ends_with(".moe.router");
    });
    if (!inner.empty()) return Match{inner, /*by_module=*/true};
    return UnknownName("`--lora`: ", kAllLinear,
                       " finds no weight matrix of a product but the output head.", Choices());
  }

  // As in the other lists, a glob passes over what is no parameter.
  Indices ByWeight(const std::string& pattern, const Test& counts) const {
    const Indices named = Where([&](const AdapterSite& site) {
      return counts(site) && (record_.IsCalled(site.weight(), pattern) ||
                              std::ranges::count(site.step_names, pattern) > 0);
    });
    return !named.empty() ? named : Where([&](const AdapterSite& site) {
      return counts(site) && site.is_parameter && record_.Matches(site.weight(), pattern);
    });
  }

  static bool HasModule(const AdapterSite& site, const std::string& pattern) {
    return site.is_parameter && !site.module.empty() &&
           (MatchesGlob(pattern, site.module) || MatchesGlob(pattern, site.module + ".weight"));
  }

  // "*v_proj*" matches "qkv_proj" too, but means one part of it.
  Indices Narrowed(const Indices& wholes, const std::string& pattern) const {
    Indices narrowed;
    for (const size_t whole : wholes) {
      Indices parts;
      size_t next = whole + 1;
      for (; next < sites_.size() && sites_[next].is_part(); ++next) {
        if (HasModule(sites_[next], pattern)) parts.push_back(next);
      }
      if (parts.empty() || parts.size() == next - whole - 1) parts = {whole};
      narrowed.insert(narrowed.end(), parts.begin(), parts.end());
    }
    return narrowed;
  }

  std::vector<std::string> Names() const {
    std::vector<std::string> names;
    for (const AdapterSite& site : sites_) {
      const bool is_named_so = record_.IsCalled(site.weight(), site.module + ".weight");
      names.push_back(is_named_so ? site.module + ".weight" : NameOf(site, record_));
    }
    return names;
  }

  std::string Choices() const {
    return sites_.empty() ? " The model has no such weight."
                          : Text(" The model has ", QuoteAll(Names(), 4), ".");
  }

  absl::Status Unmatched(const std::string& pattern) const {
    std::vector<std::string> others;
    for (const Initializer& weight : model_.initializers) {
      if (record_.Matches(weight.value, pattern)) others.push_back(weight.value.def()->name);
    }
    const std::vector<std::string> names = Names();
    const std::string glob = Text("*", pattern, "*");
    const auto is_inside = [&](const std::string& name) { return MatchesGlob(glob, name); };
    const std::string advice = std::ranges::any_of(names, is_inside)
                                   ? Text(" A pattern covers a whole name: try ", Quote(glob), ".")
                                   : record_.ExplainAbsence(pattern) + DidYouMean(pattern, names);
    return UnknownName(
        "`--lora`: ", Quote(pattern), " matches no weight matrix of a MatMul or Gemm",
        others.empty() ? "" : Text(", only ", QuoteAll(others, 3)),
        ". Nor does it match an embedding or a Conv without groups.", advice, Choices());
  }

  const ImportedModel& model_;
  const ExportRecord& record_;
  const std::vector<AdapterSite>& sites_;
};

// A tied weight may bear the embedding's name, which then finds the product all the same.
void WarnOfTiedHead(const std::vector<AdapterSite>& sites, const std::string& pattern,
                    const Match& match, std::vector<std::string>& warnings) {
  if (match.by_module || match.sites.size() != 1 || match.sites[0] + 1 == sites.size()) return;
  const AdapterSite& product = sites[match.sites[0]];
  const AdapterSite& table = sites[match.sites[0] + 1];
  if (!Identical(product.weight(), table.weight()) || table.is_linear() || table.module.empty() ||
      !MatchesGlob(pattern, table.module + ".weight"))
    return;
  warnings.push_back(Text(Quote(pattern),
                          " adapts the head that is tied to an embedding. To adapt ",
                          "the embedding, give `--lora ", AsArgument(table.module), "`."));
}

// Makes a matrix of an adapter one of the model's initializers.
absl::Status Enrol(Value matrix, const AdapterSite& site, ImportedModel& model,
                   ExportRecord& record) {
  const Value weight = site.weight();
  const std::string& name = matrix.def()->name;
  if (!model.values.emplace(name, matrix).second) {
    return Refusal("`--lora`: the model has a tensor ", Quote(name),
                   " already. If that is an adapter, train it with `--requires-grad`; if not, "
                   "rename it.");
  }
  if (!ByteSize(matrix.dtype(), matrix.def()->tensor->dims))
    return OverLimit("`--lora`: the adapter ", Describe(matrix), " is too large.");
  model.initializers.push_back({matrix});
  Provenance provenance{.is_parameter = true, .adapted = weight};
  const std::string original =
      site.is_part() ? site.module + ".weight" : record.OriginalName(weight);
  if (!original.empty()) provenance.names = {JoinName(original, LeafOf(name))};
  record.weights[matrix.def()] = std::move(provenance);
  return absl::OkStatus();
}

// The two matrices of the adapter that an export left as nodes beside this weight, or none.
std::vector<Value> ExportedAdapter(const ImportedModel& model, const AdapterSite& site) {
  const std::string stem =
      Text(site.weight().def()->name,
           site.layer.kind == LayerKind::kEmbedding ? ".lora_embedding_" : ".lora_");
  const auto a = model.values.find(stem + "A"), b = model.values.find(stem + "B");
  if (a == model.values.end() || b == model.values.end()) return {};
  return {a->second, b->second};
}

bool IsAdapterMatrix(const AdapterSite& site) {
  const std::string& name = site.weight().def()->name;
  return MatchesGlob("*.lora_?", name) || MatchesGlob("*.lora_embedding_?", name);
}

AdapterInfo InfoOf(const Adapter& adapter, bool is_module) {
  const AdapterSite& site = *adapter.site;
  return {.kind = NameOf(site.layer.kind),
          .weight = site.weight().def()->name,
          .module = is_module && !site.is_module_assumed ? site.module : "",
          .a = adapter.a.def()->name,
          .b = adapter.b.def()->name,
          .first_output = site.first_output,
          .end_output = site.end_output,
          .output_size = site.layer.output_size,
          .rows_are_outputs = site.layer.rows_are_outputs,
          .fan_in_fan_out = site.fan_in_fan_out};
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
                                                        const Options& options, Manifest& manifest,
                                                        std::vector<std::string>& warnings) {
  std::vector<Selection::Glob> globs;
  if (options.lora.empty()) return globs;
  const auto is_name = [&](const std::string& name) { return model.values.contains(name); };
  ASSIGN_OR_RETURN(const std::vector<std::string> patterns, ReadPatterns(options.lora, is_name));
  if (patterns.empty()) return Refusal("`--lora` is an empty list. Name the weights to adapt.");

  const std::vector<AdapterSite> sites = FindAdapterSites(model, record);
  const Matcher matcher(model, record, sites);
  std::map<size_t, Indices> globs_of_site;
  std::set<std::string> chosen_modules;
  Faults faults;
  for (const std::string& pattern : patterns) {
    const absl::StatusOr<Match> found = matcher.Find(pattern);
    faults.Add(found.status());
    const Match match = found.value_or(Match());
    WarnOfTiedHead(sites, pattern, match, warnings);
    for (const size_t index : match.sites) {
      globs_of_site[index].push_back(globs.size());
      if (match.by_module) chosen_modules.insert(sites[index].module);
    }
    globs.push_back({.option = "`--lora`", .pattern = pattern});
  }
  RETURN_IF_ERROR(faults.status());

  const AdapterSettings settings = AdapterSettingsFrom(options);
  std::vector<Adapter> adapters;
  std::map<std::string, Value> a_of_module;
  for (const auto& [index, matching_globs] : globs_of_site) {
    const AdapterSite& site = sites[index];
    if (IsAdapterMatrix(site)) continue;
    if (const std::vector<Value> exported = ExportedAdapter(model, site); !exported.empty()) {
      for (const size_t glob : matching_globs)
        globs[glob].matches.insert(globs[glob].matches.end(), exported.begin(), exported.end());
      continue;
    }
    // By the original name, so that two exports of one module start alike.
    const std::string label =
        site.is_part() ? site.module + ".weight" : record.PreferredName(site.weight());
    Adapter& adapter = adapters.emplace_back(MakeAdapter(site, label, settings));
    // The weights into which an export has cut one module share its A, if it was asked for as one.
    const bool is_piece = !site.module.empty() && record.modules.contains(site.weight().def()) &&
                          std::ranges::count(sites, site.module, &AdapterSite::module) > 1;
    const bool shares_a = is_piece && chosen_modules.contains(site.module);
    if (shares_a && !a_of_module.emplace(site.module, adapter.a).second) {
      adapter.a = a_of_module.at(site.module);
    } else {
      RETURN_IF_ERROR(Enrol(adapter.a, site, model, record));
    }
    RETURN_IF_ERROR(Enrol(adapter.b, site, model, record));
    manifest.adapters.push_back(InfoOf(adapter, /*is_module=*/shares_a || !is_piece));
    for (const size_t glob : matching_globs)
      globs[glob].matches.insert(globs[glob].matches.end(), {adapter.a, adapter.b});
  }
  model.SetRoots(AddAdapters(arena, model.roots(), adapters, settings, manifest.stop_gradient));
  RETURN_IF_ERROR(arena.faults().status());
  return globs;
}

}  // namespace onnxgrad
