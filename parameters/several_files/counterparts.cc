#include "parameters/several_files/counterparts.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "base/status.h"
#include "parameters/names.h"
#include "parameters/repairs/file_index.h"

namespace onnxgrad {
namespace {

using ContentKey = std::tuple<DType, Ints, uint64_t>;

absl::StatusOr<ContentKey> ContentOf(ModelFile& file, const FileIndex& index,
                                     const std::string& name) {
  ASSIGN_OR_RETURN(const TensorPtr tensor, file.Locate(*index.Initializers(name)[0].proto, name));
  ASSIGN_OR_RETURN(const uint64_t hash, tensor->data.Hash());
  return ContentKey{tensor->dtype, tensor->dims, hash};
}

// The modules that read a weight. Only TorchScript's names of nodes are the same in each file.
std::set<std::string> ModulesReading(const FileIndex& index, const std::string& name) {
  std::set<std::string> modules;
  for (const FileIndex::Read& read : index.Readers(name)) {
    if (const auto module = ModuleOfNode(read.node->name())) modules.insert(*module);
  }
  return modules;
}

bool Overlap(const std::set<std::string>& some, const std::set<std::string>& others) {
  return std::ranges::any_of(some, [&others](const auto& one) { return others.contains(one); });
}

class CounterpartFinder {
 public:
  CounterpartFinder(ModelFile& whole, const std::set<std::string>& tuned, ModelFile& file)
      : whole_(whole), file_(file), tuned_(tuned), in_whole_(whole), in_file_(file) {}

  absl::StatusOr<std::map<std::string, std::string>> Run() {
    for (const std::string& name : in_whole_.initializer_names()) {
      ASSIGN_OR_RETURN(const ContentKey content, ContentOf(whole_, in_whole_, name));
      by_content_[content].push_back(name);
    }
    for (const std::string& name : tuned_) {
      if (in_whole_.Initializers(name).empty()) {
        return Refusal("in a model of several files, only initializers can train, and ",
                       Quote(name), " is none. Freeze it.");
      }
      tuned_modules_.merge(ModulesReading(in_whole_, name));
    }
    std::map<std::string, std::string> counterparts;
    for (const std::string& name : in_file_.initializer_names()) {
      if (in_file_.Readers(name).empty()) continue;
      ASSIGN_OR_RETURN(const std::string counterpart, CounterpartOf(name));
      if (tuned_.contains(counterpart)) counterparts[name] = counterpart;
    }
    return counterparts;
  }

 private:
  absl::StatusOr<std::string> CounterpartOf(const std::string& name) {
    ASSIGN_OR_RETURN(const ContentKey content, ContentOf(file_, in_file_, name));
    const std::set<std::string> modules = ModulesReading(in_file_, name);
    std::vector<std::string> equals = by_content_[content];
    if (equals.empty()) {
      const bool is_matrix = std::get<Ints>(content).size() > 1;
      if (modules.empty() ? !is_matrix : !Overlap(modules, tuned_modules_)) return "";
      return Refusal(file_.label(), " has other values for ", Quote(name),
                     " than the model that trains, so it cannot be tuned with that. Take all files "
                     "from one export, or do without this one.");
    }
    // Fresh norms and cloned layers are equal.
    const auto narrow_to = [&equals](const auto& holds) {
      if (std::ranges::any_of(equals, holds)) std::erase_if(equals, std::not_fn(holds));
    };
    narrow_to([&](const std::string& other) {
      return Overlap(modules, ModulesReading(in_whole_, other));
    });
    const std::string stem = WithoutToolSuffixes(name);
    narrow_to([&](const std::string& other) {
      const std::string other_stem = WithoutToolSuffixes(other);
      return !IsNumberedName(stem) && (other_stem == stem || other_stem == "encoder." + stem);
    });
    const auto is_tuned = [this](const std::string& other) { return tuned_.contains(other); };
    if (equals.size() == 1 || std::ranges::none_of(equals, is_tuned)) return equals[0];
    return Refusal(Quote(name), " of ", file_.label(), " equals ", QuoteAll(equals, 3),
                   ", and nothing tells which of those it is. Freeze them.");
  }

  ModelFile& whole_;
  ModelFile& file_;
  const std::set<std::string>& tuned_;
  FileIndex in_whole_;
  FileIndex in_file_;
  std::map<ContentKey, std::vector<std::string>> by_content_;  // The weights of `whole_`.
  std::set<std::string> tuned_modules_;
};

}  // namespace

absl::StatusOr<std::map<std::string, std::string>> FindCounterparts(
    ModelFile& whole, const std::set<std::string>& tuned, ModelFile& file) {
  return CounterpartFinder(whole, tuned, file).Run();
}

}  // namespace onnxgrad
