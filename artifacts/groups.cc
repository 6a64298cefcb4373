#include "artifacts/groups.h"

#include <algorithm>

#include "base/patterns.h"

namespace onnxgrad {
namespace {

using Names = std::set<std::string>;

absl::StatusOr<Names> Members(const Generation& g, const char* option,
                              const std::vector<std::string>& entries) {
  const auto is_name = [&g](const std::string& name) { return g.model.values.contains(name); };
  ASSIGN_OR_RETURN(const std::vector<std::string> patterns, ReadPatterns(entries, is_name));
  Names members;
  for (const std::string& pattern : patterns) {
    Names named;
    Names matched;
    std::vector<std::string> all;
    for (const Value weight : g.graphs.parameters.trainable) {
      all.push_back(g.record.PreferredName(weight));
      if (g.record.IsCalled(weight, pattern)) named.insert(weight.def()->name);
      if (g.record.Matches(weight, pattern)) matched.insert(weight.def()->name);
    }
    if (named.empty() && matched.empty()) {
      return UnknownName(option, ": ", Quote(pattern), " matches no parameter that trains.",
                         DidYouMean(pattern, all), " Those are ", QuoteAll(all, 4), ".");
    }
    members.merge(named.empty() ? matched : named);
  }
  return members;
}

}  // namespace

absl::Status ChooseGroups(Generation& g, Optimizer& optimizer) {
  ASSIGN_OR_RETURN(optimizer.undecayed, Members(g, "`--no-decay`", g.options.no_decay));
  if (!optimizer.undecayed.empty() && optimizer.settings.at("weight_decay") == Setting(0.0))
    g.report.warnings.emplace_back("`--no-decay` has no effect without a `--weight-decay`.");

  struct Group {
    std::string pattern;
    double scale;
    Names members;
  };
  std::vector<Group> groups;
  for (const auto& [pattern, scale] : g.options.lr_scale) {
    ASSIGN_OR_RETURN(Names members, Members(g, "`--lr-scale`", {pattern}));
    groups.push_back({pattern, scale, std::move(members)});
  }
  // A group within another is an exception to it. So the order of the options does not matter.
  std::ranges::stable_sort(groups, {}, [](const Group& group) { return group.members.size(); });
  std::map<std::string, const Group*> narrowest;
  for (const Group& group : groups) {
    for (const std::string& name : group.members) {
      const Group& own = *narrowest.emplace(name, &group).first->second;
      optimizer.rate_scales[name] = own.scale;
      if (own.scale == group.scale || (own.members.size() < group.members.size() &&
                                       std::ranges::includes(group.members, own.members)))
        continue;
      return Refusal("`--lr-scale`: ", Quote(own.pattern), " and ", Quote(group.pattern),
                     " both match ", Quote(name),
                     ", and neither is a part of the other. Narrow one, or give that ",
                     "parameter a factor of its own.");
    }
  }
  g.manifest.no_decay = {optimizer.undecayed.begin(), optimizer.undecayed.end()};
  g.manifest.lr_scale = optimizer.rate_scales;
  return absl::OkStatus();
}

}  // namespace onnxgrad
