#include "parameters/non_parameters.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "autograd/activity.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "parameters/names.h"

namespace onnxgrad {
namespace {

struct Use {
  const Node* node = nullptr;
  size_t slot = 0;
};

// Who reads a tensor, once the operators that merely rearrange it are seen through.
class Uses {
 public:
  explicit Uses(const std::vector<const Node*>& nodes) {
    for (const Node* node : nodes) {
      for (size_t slot = 0; slot < node->inputs.size(); ++slot)
        direct_[node->inputs[slot].def()].push_back({node, slot});
    }
  }

  std::vector<Use> Of(Value value) const {
    constexpr size_t kMostSteps = 256;
    std::vector<Use> uses;
    Values pending = {value};
    for (size_t i = 0; i < std::min(pending.size(), kMostSteps); ++i) {
      const auto found = direct_.find(pending[i].def());
      if (found == direct_.end()) continue;
      for (const Use& use : found->second) {
        const std::string& op = use.node->op_type;
        if (use.slot == 0 && IsOneOf(op, {"Identity", "Cast", "CastLike", "Reshape", "Transpose",
                                          "Squeeze", "Unsqueeze", "Slice", "Expand"})) {
          pending.push_back(use.node->outputs[0]);
        } else if (!IsOneOf(op, {"Shape", "Size", "CastLike"})) {
          uses.push_back(use);
        }
      }
    }
    return uses;
  }

 private:
  absl::flat_hash_map<const ValueDef*, std::vector<Use>> direct_;
};

bool IsLayerWeight(const Use& use) {
  const std::string& op = use.node->op_type;
  return (use.slot > 0 &&
          IsOneOf(op, {"MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Conv", "FusedConv",
                       "ConvTranspose", "PRelu", "LSTM", "GRU", "RNN"}));
}

bool IsQuantizationScale(const Use& use) {
  const std::string& op = use.node->op_type;
  if (op == "Mul")
    return ProducerIf(use.node->inputs[1 - use.slot], "DynamicQuantizeLinear") != nullptr;
  if (IsOneOf(op, {"MatMulIntegerToFloat", "MatMulNBits", "GatherBlockQuantized"}))
    return use.slot == 2 || use.slot == 3;
  if (op == "DynamicQuantizeMatMul") return use.slot == 2;
  return use.slot > 0 &&
         (op.starts_with("QLinear") || IsOneOf(op, {"QuantizeLinear", "DequantizeLinear"}));
}

// What the operators that read it make of a tensor; "" if that says nothing.
std::string RoleOf(const std::vector<Use>& uses) {
  for (const Use& use : uses) {
    const std::string& op = use.node->op_type;
    if (op == "BatchNormalization" && use.slot >= 3) return "BatchNorm statistic";
    if (op == "Resize" && use.slot > 0) return "Resize scales";
    if (IsQuantizationScale(use)) return "quantization scale";
    const size_t first_table = op == "GroupQueryAttention" ? 7 : use.node->domain.empty() ? 1 : 2;
    if (IsOneOf(op, {"RotaryEmbedding", "GroupQueryAttention"}) &&
        (use.slot == first_table || use.slot == first_table + 1)) {
      return "rotary table";
    }
  }
  return "";
}

// A mask holds zeros and one kind of other value: hugely negative ones to be added, or ones to be
// multiplied with or selected by. Nearly every real weight shows otherwise in its first elements.
bool IsMask(const Tensor& tensor, const std::vector<Use>& uses) {
  constexpr double kHugelyNegative = -1e4;
  constexpr int64_t kChunk = 1 << 14;
  const bool selects = std::ranges::all_of(uses, [](const Use& use) {
    return IsOneOf(use.node->op_type, {"Mul", "Sub", "Where", "Equal", "Greater", "Less"});
  });
  bool has_zero = false;
  bool has_one = false;
  bool has_negative = false;
  const uint64_t width = BitWidth(tensor.dtype) / 8;
  for (uint64_t at = 0, count = 16; at < tensor.data.size(); at += count * width, count = kChunk) {
    const auto elements =
        ReadElements({.dtype = tensor.dtype, .data = tensor.data.Sub(at, count * width)},
                     static_cast<int64_t>(count));
    if (!elements.ok()) return false;
    for (const Element& element : *elements) {
      has_zero |= element.real == 0;
      has_one |= element.real == 1;
      has_negative |= element.real <= kHugelyNegative;
      if (element.real != 0 && !(selects && element.real == 1) &&
          !(element.real <= kHugelyNegative))
        return false;
    }
    // Zeros alone are a fresh parameter. A mask shows its second value within a few rows.
    if (at > 64 * kChunk * width && !has_negative && has_zero != has_one) return false;
  }
  return has_negative || (has_zero && has_one);
}

bool IsNamedAsConstant(Value weight, const std::vector<Use>& uses) {
  const std::string& name = weight.def()->name;
  if (absl::StrContains(name, "/Constant_") || name.starts_with("_inlfunc_") ||
      IsOneOf(LeafOf(name), {"running_mean", "running_var", "inv_freq", "cos_cached", "sin_cached",
                             "masked_bias"})) {
    return true;
  }
  // Exporters number folded weights too, so such a name counts only for a lone number.
  return (IsNumberedName(name) || name.starts_with("scalar_tensor")) &&
         Product(weight.shape()).Is(1) && std::ranges::none_of(uses, IsLayerWeight);
}

// A layer that feeds a sine, as in a SIREN network, is no table of frequencies.
bool LooksLearnt(Value weight, const std::vector<Use>& uses) {
  const auto long_axes =
      std::ranges::count_if(weight.shape(), [](const Dim& dim) { return !dim.Is(1); });
  const auto is_layer = [&](const Use& use) {
    return IsLayerWeight(use) && (long_axes > 1 || !use.node->Is("MatMul"));
  };
  return IsOneOf(LeafOf(weight.def()->name), {"weight", "bias"}) ||
         std::ranges::any_of(uses, is_layer);
}

}  // namespace

NonParameters FindNonParameters(const ImportedModel& model, const ExportRecord& record,
                                const Rules& rules, const Values& roots) {
  const std::vector<const Node*> nodes = AllNodes(roots);
  const Uses all_uses(nodes);
  NonParameters found;
  Values maybe_tables;
  for (const Initializer& initializer : model.initializers) {
    const Value weight = initializer.value;
    if (!IsFloat(weight.dtype())) continue;
    const std::vector<Use> uses = all_uses.Of(weight);
    const std::optional<bool> is_parameter = record.Of(weight).is_parameter;
    std::string reason = weight.rank() == 0 ? "0-d constant" : RoleOf(uses);
    if (reason.empty() && is_parameter == false) reason = "the exporter's buffer or constant";
    if (reason.empty() && !is_parameter.has_value()) {
      if (IsNamedAsConstant(weight, uses)) {
        reason = "named as a buffer or constant";
      } else if (!uses.empty() && std::ranges::none_of(uses, IsLayerWeight) &&
                 IsMask(*weight.def()->tensor, uses)) {
        reason = "mask";
      } else if (!LooksLearnt(weight, uses)) {
        maybe_tables.push_back(weight);
      }
    }
    if (!reason.empty()) found[weight.def()] = reason;
  }

  const auto is_wave = [](const Node& node) { return node.Is("Sin") || node.Is("Cos"); };
  if (maybe_tables.empty() ||
      std::ranges::none_of(nodes, [&](const Node* node) { return is_wave(*node); }))
    return found;
  const Activity by_any_way(rules, {roots[0]}, maybe_tables);
  const Activity past_waves(rules, {roots[0]}, maybe_tables, nullptr, is_wave);
  for (const Value weight : maybe_tables) {
    if (by_any_way.IsActive(weight) && !past_waves.IsActive(weight))
      found[weight.def()] = "reaches the loss only through Sin or Cos";
  }
  return found;
}

}  // namespace onnxgrad
