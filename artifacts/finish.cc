#include "artifacts/finish.h"

#include <algorithm>

#include "ir/dim.h"
#include "ir/footprint.h"
#include "optim/update.h"
#include "passes/early_masks.h"
#include "passes/fold_transposes.h"
#include "passes/recompute.h"
#include "passes/runtime_faults.h"
#include "passes/share_sizes.h"
#include "passes/simplify.h"
#include "passes/static_forms.h"

namespace onnxgrad {

void Finish(Arena& arena, const LowerOptions& lowering, const Values& constants, Model& model) {
  Values roots = Lower(arena, model.roots(), lowering);
  if (!arena.faults().empty()) return;
  roots = Simplify(arena, FoldTransposes(arena, roots), constants, SizeSharer());
  model.SetRoots(ComputeMasksEarly(arena, roots));
}

void AddRecomputation(Arena& arena, bool activations, Model& model) {
  Values forward;
  for (const Port& port : model.outputs) {
    if (port.role == "loss" || port.role == "output" || port.role == "next_statistic")
      forward.push_back(port.value);
  }
  model.SetRoots(Recompute(arena, model.roots(), forward, activations));
}

void SuitCompilers(Arena& arena, int opset, Model& model) {
  model.SetRoots(MoveSquareWeightsLeft(arena, model.roots(), ValuesOf(model.inputs)));
  const auto is_static = [](const Port& port) { return StaticDims(port.type.shape).has_value(); };
  if (!std::ranges::all_of(model.inputs, is_static)) return;
  model.SetRoots(UseStaticForms(arena, model.roots(), opset));
}

std::optional<uint64_t> EstimateStepMemory(const Model& training,
                                           const OptimizerSettings& optimizer) {
  std::optional<uint64_t> total = PeakBytes(training.roots());
  const auto add = [&total](Value value, size_t copies) {
    const std::optional<uint64_t> size = ExactBytes(value);
    total = total && size ? std::optional(*total + copies * *size) : std::nullopt;
  };
  const size_t states = StateNames(optimizer).size();
  for (const Port& port : training.inputs)
    add(port.value, port.role == "parameter" ? 1 + states : 1);
  for (const Value weight : Initializers(training)) add(weight, 1);
  return total;
}

}  // namespace onnxgrad
