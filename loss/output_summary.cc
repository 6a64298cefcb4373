#include "loss/output_summary.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/dtype.h"

namespace onnxgrad {

// By their names, or, as TorchScript numbers outputs that it is not given names for, by being an
// even number of tensors of rank 4 and one shape after the first output.
std::vector<bool> FindCache(const Ports& outputs) {
  std::vector<bool> named;
  std::vector<bool> shaped;
  int64_t lone = 0;  // The states of convolutions, which come in no pairs.
  for (const Port& port : outputs) {
    const std::string name = absl::AsciiStrToLower(port.name);
    named.push_back(
        std::ranges::any_of(std::array{"present", "past", "cache", "key", "value"},
                            [&](const char* word) { return absl::StrContains(name, word); }));
    if (name.starts_with("present") && absl::StrContains(name, "conv")) ++lone;
    const Value last = outputs.back().value;
    shaped.push_back(!shaped.empty() && last.has_rank() && last.rank() == 4 &&
                     port.value.has_rank() && port.value.rank() == 4 &&
                     Same(port.value.dim(-1), last.dim(-1)));
  }
  const auto holds_pairs = [](const std::vector<bool>& marks, int64_t others) {
    const int64_t count = std::count(marks.begin(), marks.end(), true) - others;
    return count >= 2 && count % 2 == 0;
  };
  if (holds_pairs(named, lone)) return named;
  const bool predicts_tokens = outputs[0].value.has_rank() && outputs[0].value.rank() == 3;
  return predicts_tokens && holds_pairs(shaped, 0) ? shaped : std::vector<bool>(outputs.size());
}

std::string ExplainOutputChoice(const Ports& outputs) {
  constexpr size_t kMostGroups = 12;
  std::vector<std::string> names;
  for (const Port& port : outputs) names.push_back(port.name);
  const std::vector<NameGroup> groups = GroupNames(names);
  std::string text;
  for (size_t i = 0; i < std::min(groups.size(), kMostGroups); ++i) {
    const NameGroup& group = groups[i];
    text += Text(
        "\n  ", Printable(group.pattern), "  ", outputs[group.members[0]].type,
        group.members.size() > 1 ? Text("  (", Count(group.members.size(), "output"), ")") : "");
  }
  if (groups.size() > kMostGroups)
    text += Text("\n  and ", Count(groups.size() - kMostGroups, "more group"));

  const std::vector<bool> is_cache = FindCache(outputs);
  const int64_t cached = std::count(is_cache.begin(), is_cache.end(), true);
  if (cached > 0)
    text += Text("\n", cached,
                 " of them look like a key/value cache, which training does not need. `--no-cache` "
                 "drops it.");
  size_t best = 0;
  const auto suits = [&](size_t i) {
    return !is_cache[i] && IsFloat(outputs[i].type.dtype) &&
           !(outputs[i].type.shape && outputs[i].type.shape->empty());
  };
  while (best < outputs.size() && !suits(best)) ++best;
  return Text(text, "\nSay which one the loss reads, for example: `--loss-input ",
              AsArgument(names[best % names.size()]), "`");
}

Value LastFloatsBefore(Value tensor) {
  const std::vector<const Node*> nodes = TopologicalOrder({tensor}, nullptr);
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    for (const Value output : (*node)->outputs) {
      if (IsTensor(output.type()) && IsFloat(output.dtype()) && !output.def()->name.empty())
        return output;
    }
  }
  return {};
}

std::string AdviseOnScoresBefore(Value tensor) {
  if (const Value scores = LastFloatsBefore(tensor)) {
    return Text("Name the scores that lead to it, for example: `--loss-input ",
                AsArgument(scores.def()->name), "`");
  }
  return "No node before it computes floats, so nothing there can train. Start from another model.";
}

}  // namespace onnxgrad
