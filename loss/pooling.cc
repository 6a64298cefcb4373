#include "loss/pooling.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/dim.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

// As the layer that made `x` tells.
std::optional<int64_t> FeatureAxis(Value x) {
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
  return std::nullopt;
}

// The one axis beside the first that has several elements.
std::optional<int64_t> OnlyLongAxis(Value x) {
  for (int64_t axis = 1; axis < x.rank(); ++axis) {
    const int64_t size = x.dim(axis).constant().value_or(0);
    if (size > 1 && Product(std::span(x.shape()).subspan(1)).Is(size)) return axis;
  }
  return std::nullopt;
}

}  // namespace

int64_t ExampleAxis(Value x, const Ports& inputs) {
  if (!x.has_rank() || x.rank() < 3) return 0;
  const auto is_named_batch = [](const Dim& dim) {
    return absl::StrContains(absl::AsciiStrToLower(dim.ToString()), "batch");
  };
  if (is_named_batch(x.dim(0)) || is_named_batch(x.dim(1))) return is_named_batch(x.dim(0)) ? 0 : 1;
  const auto first = std::ranges::find_if(
      inputs, [](const Port& port) { return port.value.has_rank() && port.value.rank() > 1; });
  if (first == inputs.end()) return 0;
  const Dim batch = first->value.dim(0);
  return !Same(x.dim(0), batch) && Same(x.dim(1), batch) ? 1 : 0;
}

Value ExamplesFirst(Value x, int64_t example_axis) {
  return example_axis == 0 ? x : MoveAxis(x, example_axis, 0);
}

Pooling ChoosePooling(Value features, std::optional<Pool> pool, const Ports& inputs,
                      std::vector<std::string>& warnings) {
  if (const std::optional<int64_t> axis = OnlyLongAxis(features); axis && features.rank() > 3)
    return {*axis, Pool::kMean};
  // Where no layer tells, ONNX has tokens first and pixels last.
  const int64_t usual = OnlyLongAxis(features).value_or(features.rank() == 3 ? 2 : 1);
  Pooling pooling{FeatureAxis(features).value_or(usual), features.rank() > 2 ? pool : std::nullopt};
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
