#include "loss/pooling.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/dim.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

// The layer that made `x` tells. Without one, ONNX has tokens first and pixels last.
int64_t FeatureAxis(Value x) {
  const int64_t last = x.rank() - 1;
  for (const Node* node = Producer(x); node != nullptr;) {
    const std::string& op = node->op_type;
    if (absl::StrContains(op, "Conv") || op.ends_with("Pool") || op == "BatchNormalization")
      return 1;
    if (absl::StrContains(op, "MatMul") || op == "LayerNormalization") return last;
    const bool moves_axes = node->Is("Transpose");
    const auto source = std::ranges::find_if(node->inputs, [&](Value input) {
      return Producer(input) != nullptr &&
             (moves_axes || SameShape(input.type().shape, x.type().shape));
    });
    if (source == node->inputs.end()) break;
    if (moves_axes) {
      const Ints order = View(*node).IntList("perm");
      const int64_t axis = std::ranges::find(order, FeatureAxis(*source)) - order.begin();
      if (axis > 0 && axis < std::ssize(order)) return axis;
      break;
    }
    node = Producer(*source);
  }
  return last == 2 ? last : 1;
}

}  // namespace

Pooling ChoosePooling(Value features, std::optional<Pool> pool, const Ports& inputs,
                      std::vector<std::string>& warnings) {
  Pooling pooling{FeatureAxis(features), features.rank() > 2 ? pool : std::nullopt};
  if (features.rank() > 3 && Product(std::span(features.shape()).subspan(2)).Is(1))
    return {1, Pool::kMean};
  if (features.rank() != 3 || pool != Pool::kMean) return pooling;
  const Dim tokens = features.dim(3 - pooling.feature_axis);
  for (const Port& input : inputs) {
    const std::string name = absl::AsciiStrToLower(input.name);
    if (!absl::StrContains(name, "mask") || !input.value.has_rank() || input.value.rank() != 2 ||
        (pooling.mask && name != "attention_mask"))
      continue;
    // A speech encoder's mask covers samples, and its frames are a function of their number.
    const Dim length = input.value.dim(1);
    const bool is_derived = !Same(length, tokens) && absl::StrContains(tokens.ToString(), "//");
    if (Differ(length, tokens) || is_derived || absl::StrContains(name, "padding")) {
      warnings.push_back(Text("the mean over ", Describe(features), " includes padding, since ",
                              Describe(input.value), " is not known to mark its real positions. ",
                              "Give batches of one length, or pool in a custom loss."));
      continue;
    }
    pooling.mask_name = input.name;
    pooling.mask = input.value;
  }
  return pooling;
}

Value Pooled(Value features, const Pooling& pooling) {
  const int64_t last = features.rank() - 1;
  Value x = Widen(features);
  if (pooling.pool == Pool::kMean && !pooling.mask) {
    Ints axes = AxisRange(1, last + 1);
    std::erase(axes, pooling.feature_axis);
    return ReduceMean(x, axes, /*keep_dims=*/false);
  }
  if (pooling.feature_axis != last) x = MoveAxis(x, pooling.feature_axis, last);
  if (pooling.pool == Pool::kMean) {
    const Value weights = Unsqueeze(Cast(pooling.mask, x.dtype()), {2});
    return ReduceSum(x * weights, {1}, /*keep_dims=*/false) /
           Max(ReduceSum(weights, {1}, /*keep_dims=*/false), 1e-9);
  }
  while (pooling.pool == Pool::kFirst && x.has_rank() && x.rank() > 2)
    x = Gather(x, x.builder().Index(0), 1);
  return x;
}

}  // namespace onnxgrad
