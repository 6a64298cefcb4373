// Exports store equal tensors once, drop biases of zeros, and copy weights into both branches of a
// decoder. That computes the same, but trains differently. A repair edits the file's proto so that
// each parameter of the original network is one initializer again. The manifest lists the repairs,
// and the export of the tuned model repeats them.

#ifndef ONNXGRAD_PARAMETERS_REPAIRS_REPAIRS_H_
#define ONNXGRAD_PARAMETERS_REPAIRS_REPAIRS_H_

#include <map>
#include <string>
#include <vector>

#include "onnx_io/model_file.h"
#include "onnxgrad/manifest.h"

namespace onnxgrad {

struct Repairs {
  std::vector<WeightRepair> made;
  // Weights of a merged decoder whose counterpart in the branch with a cache holds other numbers,
  // and that counterpart's name. Tuning one would leave the other behind.
  std::map<std::string, std::string> unpaired;
};

// Finds the repairs that the file needs, and makes them.
absl::StatusOr<Repairs> RepairWeights(ModelFile& file);

// Makes repairs that were found on the same file before. Ties leave the graph as it is.
absl::Status RepeatRepairs(ModelFile& file, const std::vector<WeightRepair>& repairs);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_REPAIRS_REPAIRS_H_
