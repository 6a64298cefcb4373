#include "parameters/non_parameters.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "autograd/activity.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "parameters/names.h"
#include "parameters/tables.h"
#include "parameters/uses.h"

namespace onnxgrad {
namespace {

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
      name.ends_with("_buffer") ||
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

// Why a tensor is no parameter, and why that judgement, or the opposite one, is in doubt.
struct Verdict {
  std::string reason;
  std::string doubt;
};

// tf2onnx and Paddle2ONNX store scalars with the shape [1] or [1, 1, 1, 1].
Verdict JudgeOneNumber(Value weight, const std::vector<Use>& uses) {
  const std::string name = absl::AsciiStrToLower(weight.def()->name);
  const auto is_bias_of_one_output = [](const Use& use) {
    const Node* layer = LayerOfBias(use);
    return layer != nullptr &&
           (layer == use.node || layer->outputs[0].dim(layer->Is("MatMul") ? -1 : 1).Is(1));
  };
  if (LooksLearnt(weight, uses) || absl::StrContains(name, "bias") ||
      absl::StrContains(name, "readvariableop") || std::ranges::any_of(uses, IsLayerWeight) ||
      std::ranges::any_of(uses, is_bias_of_one_output)) {
    return {};
  }
  const auto is_bound = [](const Use& use) {
    return IsOneOf(use.node->op_type, {"Max", "Min", "Clip", "Greater", "Less"});
  };
  if (std::ranges::all_of(uses, is_bound)) return {.reason = "a bound"};
  if (absl::StrContains(name, "const")) return {.reason = "named as a buffer or constant"};
  return {.doubt = "one number"};
}

// As in (image - mean) / deviation, before any layer.
bool NormalizesInput(const Use& use) {
  Value x = use.node->inputs[0];
  if (use.slot != 1 || !(IsOneOf(use.node->op_type, {"Sub", "Div"}) ||
                         (use.node->Is("Mul") && ProducerIf(x, "Sub") != nullptr)))
    return false;
  for (int steps = 0; steps < 8 && Producer(x) != nullptr; ++steps) {
    if (!IsOneOf(Producer(x)->op_type, {"Sub", "Div", "Mul", "Cast", "Transpose", "Resize"})) break;
    x = Producer(x)->inputs[0];
  }
  return Producer(x) == nullptr && x.def()->tensor == nullptr;
}

Verdict JudgeValues(Value weight, const std::vector<Use>& uses) {
  const Tensor& tensor = *weight.def()->tensor;
  const bool is_layers = std::ranges::any_of(uses, IsLayerWeight);
  if (!is_layers && IsMask(tensor, uses)) return {.reason = "mask"};
  if (ElementCount(tensor.dims) == 1) return JudgeOneNumber(weight, uses);
  if (!LooksLearnt(weight, uses) && std::ranges::all_of(uses, NormalizesInput))
    return {.doubt = "they normalize an input"};
  const bool is_kernel = std::ranges::all_of(
      uses, [](const Use& use) { return use.slot == 1 && use.node->op_type.starts_with("Conv"); });
  const Table table =
      RecognizeTable(tensor, /*also_columns=*/!is_layers && !LooksLearnt(weight, uses));
  if (is_kernel && table == Table::kCounting)
    return {.reason = "a fixed kernel that counts from 0"};
  if (is_kernel && table == Table::kLongWaves) return {.reason = "a fixed Fourier basis or filter"};
  return {.doubt = table == Table::kNone ? "" : "its values follow a formula"};
}

// The exporter's own word counts before the tensor's shape, name and values.
Verdict Judge(Value weight, const std::vector<Use>& uses, const ExportRecord& record) {
  const std::optional<bool> is_parameter = record.Of(weight).is_parameter;
  const std::string role = RoleOf(uses);
  if (weight.rank() == 0 && (is_parameter != true || weight.def()->baked)) {
    const bool may_be_one = !is_parameter && record.names_only_module_tensors && role.empty() &&
                            !uses.empty() && !IsNamedAsConstant(weight, uses);
    return {"0-d constant", may_be_one ? "a scalar of the module" : ""};
  }
  if (!role.empty()) return {role};
  if (is_parameter) return {*is_parameter ? "" : "the exporter's buffer or constant"};
  if (IsNamedAsConstant(weight, uses)) return {"named as a buffer or constant"};
  return uses.empty() ? Verdict() : JudgeValues(weight, uses);
}

}  // namespace

NonParameters FindNonParameters(const ImportedModel& model, const ExportRecord& record,
                                const Rules& rules, const Values& roots, Doubts& doubts) {
  const std::vector<const Node*> nodes = AllNodes(roots);
  const Uses all_uses(nodes);
  NonParameters found;
  Values maybe_tables;
  for (const Initializer& initializer : model.initializers) {
    const Value weight = initializer.value;
    if (!IsFloat(weight.dtype())) continue;
    const std::vector<Use> uses = all_uses.Of(weight);
    const auto [reason, doubt] = Judge(weight, uses, record);
    if (!reason.empty()) found[weight.def()] = reason;
    if (!doubt.empty()) doubts[weight.def()] = doubt;
    if (reason.empty() && !record.Of(weight).is_parameter && !LooksLearnt(weight, uses))
      maybe_tables.push_back(weight);
  }

  const auto is_wave = [](const Node& node) { return node.Is("Sin") || node.Is("Cos"); };
  if (maybe_tables.empty() ||
      std::ranges::none_of(nodes, [&](const Node* node) { return is_wave(*node); }))
    return found;
  const Activity by_any_way(rules, {roots[0]}, maybe_tables);
  const Activity past_waves(rules, {roots[0]}, maybe_tables, nullptr, is_wave);
  for (const Value weight : maybe_tables) {
    if (!by_any_way.IsActive(weight) || past_waves.IsActive(weight)) continue;
    found[weight.def()] = "reaches the loss only through Sin or Cos";
    // Rotary frequencies follow a formula or have made-up names. Others may well be learnt.
    const bool is_table = doubts.erase(weight.def()) > 0 || IsNumberedName(weight.def()->name);
    if (!is_table || ElementCount(weight.def()->tensor->dims) == 1)
      doubts[weight.def()] = "frequencies or phases";
  }
  return found;
}

}  // namespace onnxgrad
