// Resolves the entries of --requires-grad and --frozen to tensors.

#ifndef ONNXGRAD_PARAMETERS_SELECTION_H_
#define ONNXGRAD_PARAMETERS_SELECTION_H_

#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "onnx_io/import.h"
#include "onnxgrad/artifacts.h"
#include "onnxgrad/onnxblock.h"
#include "parameters/non_parameters.h"

namespace onnxgrad {

struct Selection {
  struct Glob {
    const char* option = "";
    std::string pattern;
    Values matches;  // Parameters only.
  };

  std::vector<std::string> patterns;  // As given, with the lines of files.
  Values named;                       // By their exact names.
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
                                  Leniency leniency, Faults& faults,
                                  std::vector<std::string>& warnings);

// The entries of --stop-gradient as names of the file's tensors, for entries that name a node, or a
// weight as it was called before the export. The others stay as they are.
std::vector<std::string> TensorsToStop(const ImportedModel& model, const ExportRecord& record,
                                       const Options& options);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_SELECTION_H_
