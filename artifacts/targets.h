// The two layouts of the artifacts. docs/artifacts.md describes them.

#ifndef ONNXGRAD_ARTIFACTS_TARGETS_H_
#define ONNXGRAD_ARTIFACTS_TARGETS_H_

#include <optional>
#include <vector>

#include "artifacts/parameters.h"
#include "ir/save.h"
#include "optim/settings.h"

namespace onnxgrad {

// The names by which ONNX Runtime's training API recognises these inputs.
inline constexpr char kOrtBufferSuffix[] = "_grad.accumulation.buffer";
inline constexpr char kOrtResetFlag[] = "lazy_reset_grad";

// What both layouts are made from.
struct TrainingGraphs {
  Model training;    // The data inputs; the loss and the additional outputs.
  Model evaluation;  // The same in inference mode.
  Parameters parameters;
  Values gradients;           // Of parameters.differentiated().
  Values updated_statistics;  // Of parameters.statistics; only for target `standard`.
};

struct ArtifactModels {
  Model training;
  Model evaluation;
  std::optional<Model> optimizer;
  std::optional<Model> step;
  Ports forward_outputs;  // Of the user's model. The eval model keeps them under their names.

  std::vector<Model*> all();
};

absl::StatusOr<ArtifactModels> LayOutForOrt(Arena& arena, const TrainingGraphs& graphs,
                                            const OptimizerSettings& optimizer);
ArtifactModels LayOutForStandard(Arena& arena, const TrainingGraphs& graphs,
                                 const OptimizerSettings& optimizer);

// The optimizer model of that layout alone.
Model StandardOptimizerModel(Arena& arena, const Values& trainable,
                             const OptimizerSettings& settings);

// The training model of that layout, with the update in place of the gradients.
Model StepModel(Arena& arena, const Model& training, const Values& trainable,
                const OptimizerSettings& settings);

inline std::vector<Model*> ArtifactModels::all() {
  std::vector<Model*> models = {&training, &evaluation};
  if (optimizer) models.push_back(&*optimizer);
  if (step) models.push_back(&*step);
  return models;
}

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_TARGETS_H_
