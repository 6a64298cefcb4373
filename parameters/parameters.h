// Decides what trains.

#ifndef ONNXGRAD_PARAMETERS_PARAMETERS_H_
#define ONNXGRAD_PARAMETERS_PARAMETERS_H_

#include <string>
#include <utility>
#include <vector>

#include "autograd/rules.h"
#include "onnx_io/import.h"
#include "onnxgrad/artifacts.h"
#include "parameters/selection.h"

namespace onnxgrad {

// Each list is in the order of the initializers, which those of Constant nodes follow.
struct Parameters {
  Values trainable;
  Values inputs;      // Inputs of the model whose gradient is asked for.
  Values statistics;  // Updated in each step, but not by the optimizer.
  Values frozen;      // Parameters that do not train, and whatever else --frozen names.
  Values stored;      // All that the checkpoint holds, and so the models take as inputs.
  std::vector<std::pair<Value, std::string>> constants;  // With why each is no parameter.
  std::vector<WeightRepair> repairs;  // Those that concern a tensor which may change.

  Values differentiated() const;
};

// `training_roots` starts as the outputs of `forward`. Whether the loss depends on a weight shows
// only in what operators expand to, so it comes back with the gradient path expanded. Afterwards,
// no stored tensor counts as a constant, and both read one tensor for the copies of a tied weight
// that trains.
absl::StatusOr<Parameters> ChooseParameters(Arena& arena, const Rules& rules,
                                            const ImportedModel& model, const ExportRecord& record,
                                            const std::vector<Selection::Glob>& adapters,
                                            Model& forward, const Options& options,
                                            Leniency leniency, Values& training_roots,
                                            std::vector<std::string>& warnings);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_PARAMETERS_H_
