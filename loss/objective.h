// Attaches the loss to the model, and chooses the outputs.

#ifndef ONNXGRAD_LOSS_OBJECTIVE_H_
#define ONNXGRAD_LOSS_OBJECTIVE_H_

#include <string>
#include <vector>

#include "loss/kind.h"
#include "onnx_io/import.h"
#include "onnxgrad/artifacts.h"

namespace onnxgrad {

struct Objective {
  // Its inputs are the model's and the loss's, and its outputs the loss and the additional ones.
  // The model's own outputs are kept, so that a trained model can be exported from the eval model.
  Model model;
  Settings settings;  // For the manifest.
};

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

#endif  // ONNXGRAD_LOSS_OBJECTIVE_H_
