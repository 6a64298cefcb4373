#include "parameters/names.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace onnxgrad {

bool IsNumberedName(const std::string& name) {
  // TorchScript's name for a value that it lacks one for is "onnx::<reader>_<number>".
  const size_t number = name.starts_with("onnx::") ? name.rfind('_') + 1
                        : name.starts_with("val_") ? 4
                                                   : 0;
  return number < name.size() && name.find_first_not_of("0123456789", number) == std::string::npos;
}

std::string WithoutToolSuffixes(const std::string& name) {
  for (const std::string suffix : {"_quantized", "_DQ_Q4", "_DQ_Q8", "_Q2", "_Q4", "_Q8"}) {
    if (name.ends_with(suffix))
      return WithoutToolSuffixes(name.substr(0, name.size() - suffix.size()));
  }
  const std::string stem = SplitRepetition(name).first;
  if (stem == name || !stem.ends_with("_merged")) return name;
  return WithoutToolSuffixes(stem.substr(0, stem.rfind('_')));
}

std::optional<std::string> ModuleOfNode(const std::string& node_name) {
  if (!node_name.starts_with('/')) return std::nullopt;
  std::vector<std::string> calls = absl::StrSplit(node_name.substr(1), '/');
  calls.pop_back();
  std::string scope;
  std::string previous;
  for (const std::string& call : calls) {
    // The name of a numbered child repeats that of its container.
    const bool repeats = call.starts_with(previous + ".");
    scope = JoinName(scope, repeats ? call.substr(previous.size() + 1) : call);
    previous = call;
  }
  return scope;
}

std::pair<std::string, int> SplitRepetition(const std::string& name) {
  const size_t mark = name.rfind('_');
  int count = 0;
  if (mark == std::string::npos || !absl::SimpleAtoi(name.substr(mark + 1), &count))
    return {name, 0};
  return {name.substr(0, mark), count};
}

bool RepeatsModule(const std::string& name, const std::string& first) {
  const std::vector<std::string> parts = absl::StrSplit(name, '.', absl::SkipEmpty());
  const std::vector<std::string> originals = absl::StrSplit(first, '.', absl::SkipEmpty());
  return std::ranges::equal(parts, originals, [](const auto& part, const auto& original) {
    return part == original || SplitRepetition(part).first == original;
  });
}

std::string ModuleOf(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

std::string LeafOf(const std::string& name) { return name.substr(name.rfind('.') + 1); }

std::string JoinName(const std::string& module, const std::string& leaf) {
  return module.empty() ? leaf : Text(module, ".", leaf);
}

}  // namespace onnxgrad
