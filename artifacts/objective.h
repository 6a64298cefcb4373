// Attaches the loss to the model, and chooses the outputs.

#ifndef ONNXGRAD_ARTIFACTS_OBJECTIVE_H_
#define ONNXGRAD_ARTIFACTS_OBJECTIVE_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ir/model_file.h"
#include "ir/save.h"
#include "onnxgrad/artifacts.h"
#include "passes/import.h"

namespace onnxgrad {

struct Objective {
  // Its inputs are the model's and the loss's, and its outputs the loss and the additional ones.
  // The model's own outputs are kept, so that a trained model can be exported from the eval model.
  Model model;
  std::optional<int64_t> class_axis;
};

// Gives the shape that the file declares for a tensor, or else implies, before dims are pinned.
using UnpinnedShape = std::function<std::optional<Shape>(const std::string& name)>;

struct LossModel {
  ModelFile::Ptr file;  // Null without one.
  ImportOptions import_options;
};

// The names and weights of a loss model are added to `model`.
absl::StatusOr<Objective> AttachLoss(Arena& arena, ImportedModel& model,
                                     const LossModel& loss_model,
                                     const UnpinnedShape& unpinned_shape, const Options& options,
                                     std::vector<std::string>& warnings);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_OBJECTIVE_H_
