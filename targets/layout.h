// The two layouts of the artifacts. docs/artifacts.md describes them.

#ifndef ONNXGRAD_TARGETS_LAYOUT_H_
#define ONNXGRAD_TARGETS_LAYOUT_H_

#include <optional>
#include <vector>

#include "checkpoint/roles.h"
#include "onnx_io/save.h"
#include "onnxgrad/runtime.h"
#include "optim/kind.h"
#include "parameters/parameters.h"

namespace onnxgrad {

// The newest opset that ONNX Runtime's last training release loads.
inline constexpr int kNewestOrtOpset = 21;

// The names by which ONNX Runtime's training API recognises these inputs.
inline constexpr char kOrtBufferSuffix[] = "_grad.accumulation.buffer";
inline constexpr char kOrtAccumulatedSuffix[] = "_grad.accumulation.out";
inline constexpr char kOrtResetFlag[] = "lazy_reset_grad";

// The metadata in which the models list the forward model's outputs, as JSON.
inline constexpr char kForwardOutputsKey[] = "onnxgrad.forward_outputs";

// What both layouts are made from.
struct TrainingGraphs {
  Model training;    // The data inputs; the loss and the additional outputs.
  Model evaluation;  // The same in inference mode.
  Parameters parameters;
  Values gradients;           // Of parameters.differentiated().
  Values updated_statistics;  // Of parameters.statistics; only for target `standard`.
  Value loss_scale_state;  // An input of the backward pass, if the optimizer adapts the loss scale.
};

struct ArtifactModels {
  Model training;
  Model evaluation;
  std::optional<Model> optimizer;
  std::optional<Model> step;
  std::optional<Model> prediction;
  std::vector<Model> halves;  // The features model and those that take its results, or none.

  std::vector<Model*> all();
};

absl::StatusOr<ArtifactModels> LayOutForOrt(Arena& arena, const TrainingGraphs& graphs,
                                            const std::optional<Optimizer>& optimizer);
ArtifactModels LayOutForStandard(Arena& arena, const TrainingGraphs& graphs,
                                 const std::optional<Optimizer>& optimizer);

// The optimizer model of that layout alone. Only the element types of `gradients` count.
Model StandardOptimizerModel(Arena& arena, const Values& trainable, const Values& gradients,
                             const Optimizer& optimizer);

// The same for one flat float32 parameter of any size. It takes all gradients' norm too.
Model SliceUpdateModel(Arena& arena, const Optimizer& optimizer);

// New roots for a training or step model, whose statistics stay if a gradient is not finite.
Values WithStatisticsOfFiniteSteps(const Model& model);

// The part of an eval model that computes these of its outputs and kept values, without the loss.
Model PredictionModel(const Model& evaluation, const std::vector<std::string>& outputs);

// The training model of that layout, with the update in place of the gradients.
Model StepModel(Arena& arena, const Model& training, const Values& trainable,
                const Optimizer& optimizer);

// `options`, with what a driver must know of the model's ports among the metadata.
SaveOptions WithRoles(SaveOptions options, const Model& model);

inline std::vector<Model*> ArtifactModels::all() {
  std::vector<Model*> models = {&training, &evaluation};
  if (optimizer) models.push_back(&*optimizer);
  if (step) models.push_back(&*step);
  if (prediction) models.push_back(&*prediction);
  for (Model& half : halves) models.push_back(&half);
  return models;
}

}  // namespace onnxgrad

#endif  // ONNXGRAD_TARGETS_LAYOUT_H_
