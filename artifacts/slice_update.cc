#include "artifacts/slice_update.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "base/dim.h"
#include "onnx_io/lower.h"
#include "passes/simplify.h"
#include "targets/runtimes/faults.h"

namespace onnxgrad {

absl::StatusOr<std::string> DescribeSliceUpdate(const Generation& g) {
  constexpr int64_t kLargeParameter = 1 << 18;
  if (!g.optimizer || g.options.target != Target::kStandard) return "";
  const Optimizer& optimizer = *g.optimizer;
  const Values& parameters = g.graphs.parameters.trainable;
  const auto is_float32 = [](Value x) { return x.dtype() == DType::kFloat32; };
  const auto is_large = [](Value x) { return AtMost(kLargeParameter, Product(x.shape())); };
  if (!optimizer.is_elementwise || optimizer.skips_nonfinite || !optimizer.undecayed.empty() ||
      !optimizer.rate_scales.empty() || !std::ranges::all_of(parameters, is_float32) ||
      std::ranges::none_of(parameters, is_large))
    return "";

  Arena arena;
  Model model = SliceUpdateModel(arena, optimizer);
  const LowerOptions lowering = LoweringFor(kStockOnnxRuntime, g.report.opset);
  model.SetRoots(Simplify(arena, Lower(arena, model.roots(), lowering), {}));
  RETURN_IF_ERROR(arena.faults().status());
  SharedWeights all_inline;
  ASSIGN_OR_RETURN(const SavedModel saved, SaveModel(model, {g.report.opset}, all_inline));
  ASSIGN_OR_RETURN(const std::string content, saved.content.Read());
  return absl::Base64Escape(content);
}

}  // namespace onnxgrad
