// Resolves the entries of --requires-grad and --frozen to tensors.

#ifndef ONNXGRAD_ARTIFACTS_SELECTION_H_
#define ONNXGRAD_ARTIFACTS_SELECTION_H_

#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "artifacts/non_parameters.h"
#include "onnxgrad/artifacts.h"
#include "passes/import.h"

namespace onnxgrad {

using ValueSet = absl::flat_hash_set<const ValueDef*>;

struct Selection {
  struct Glob {
    const char* option = "";
    std::string pattern;
    Values matches;  // Parameters only.
  };

  Values named;  // By their exact names.
  std::vector<Glob> globs;

  ValueSet Matched() const;
};

struct Selections {
  Selection trainable;  // What --requires-grad names.
  Selection frozen;
};

// Adds each entry that matches nothing to `faults`.
absl::StatusOr<Selections> Select(const ImportedModel& model, const ExportRecord& record,
                                  const NonParameters& non_parameters, const Options& options,
                                  Faults& faults, std::vector<std::string>& warnings);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_SELECTION_H_
