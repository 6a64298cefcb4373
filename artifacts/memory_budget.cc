#include "artifacts/memory_budget.h"

#include <algorithm>
#include <limits>

#include "base/dim.h"

namespace onnxgrad {
namespace {

bool Exceeds(std::optional<uint64_t> bytes, const Options& options) {
  return bytes && options.memory_budget && *bytes > options.memory_budget->count;
}

}  // namespace

absl::Status CheckMemoryBudget(Generation& g) {
  if (!g.options.memory_budget) return absl::OkStatus();
  if (Exceeds(g.report.step_memory, g.options)) return OverLimit("the plan does not fit");
  if (g.report.step_memory) return absl::OkStatus();
  std::string dims;
  for (const std::string& name : g.model.dim_names) {
    const auto has_it = [&name](const Port& port) {
      return std::ranges::count(port.type.shape.value_or(Shape()), name, &Dim::ToString) > 0;
    };
    if (std::ranges::any_of(g.graphs.training.inputs, has_it))
      dims += Text(" ", QuoteArgument(name + "=SIZE"));
  }
  return Refusal(
      "`--memory-budget` needs the size of every tensor",
      dims.empty()
          ? ", but some depend on the data. For the least memory, give `--recompute` instead."
          : Text(". Give `--dim", dims, "`."));
}

absl::Status TryMemoryPlans(const Options& options,
                            const std::function<Attempt(Rebuilt)>& generate) {
  if (!options.memory_budget)
    return generate(options.recompute ? Rebuilt::kLayers : Rebuilt::kNothing).status;
  uint64_t least = std::numeric_limits<uint64_t>::max();
  for (const Rebuilt plan : {Rebuilt::kNothing, Rebuilt::kCheapNodes, Rebuilt::kHalfOfLayers,
                             Rebuilt::kLayers, Rebuilt::kAttention}) {
    const Attempt attempt = generate(plan);
    if (!Exceeds(attempt.step_memory, options)) return attempt.status;
    least = std::min(least, attempt.step_memory.value_or(least));
  }
  constexpr uint64_t kMebibyte = 1U << 20U;
  return OverLimit("no plan fits `--memory-budget` ", ByteCount(options.memory_budget->count),
                   ": the least that a step needs is about ", ByteCount(least),
                   ". Give `--memory-budget ", (least + kMebibyte - 1) / kMebibyte,
                   "MiB`, make the batch or the sequence smaller, or train fewer parameters.");
}

}  // namespace onnxgrad
