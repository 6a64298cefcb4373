#include "parameters/non_parameters.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "autograd/activity.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "parameters/names.h"
#include "parameters/tables.h"
#include "parameters/tensor_values.h"
#include "parameters/uses.h"
#include "parameters/weight_products.h"

namespace onnxgrad {
namespace {

bool IsQuantizationScale(const Use& use) {
  const std::string& op = use.node->op_type;
  if (op == "Mul")
    return ProducerIf(use.node->inputs[1 - use.slot], "DynamicQuantizeLinear") != nullptr;
  if (IsOneOf(op, {"MatMulIntegerToFloat", "MatMulNBits", "GatherBlockQuantized"}))
    return use.slot == 2 || use.slot == 3;
  if (op == "QMoE") return use.slot == 3 || use.slot == 6;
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
  const std::string name = WithoutToolSuffixes(weight.def()->name);
  if (absl::StrContains(name, "/Constant_") || name.starts_with("_inlfunc_") ||
      name.ends_with("_buffer") ||
      IsOneOf(LeafOf(name), {"running_mean", "running_var", "inv_freq", "cos_cached", "sin_cached",
                             "masked_bias"})) {
    return true;
  }
  // Exporters number folded weights too, so such a name counts only for a lone number.
  return (IsNumberedName(name) || name.starts_with("scalar_tensor") ||
          absl::StrContains(name, "_output_")) &&
         Product(weight.shape()).Is(1) && std::ranges::none_of(uses, IsLayerWeight);
}

bool IsNamedAsParameter(Value weight) {
  return IsOneOf(LeafOf(WithoutToolSuffixes(weight.def()->name)), {"weight", "bias"});
}

// A layer that feeds a sine, as in a SIREN network, is no table of frequencies.
bool LooksLearnt(Value weight, const std::vector<Use>& uses) {
  const auto long_axes =
      std::ranges::count_if(weight.shape(), [](const Dim& dim) { return !dim.Is(1); });
  const auto is_layer = [&](const Use& use) {
    return IsLayerWeight(use) && (long_axes > 1 || !use.node->Is("MatMul"));
  };
  return IsNamedAsParameter(weight) || std::ranges::any_of(uses, is_layer);
}

// Why a tensor is no parameter, and why that judgement, or the opposite one, is in doubt.
struct Verdict {
  std::string reason;
  std::string doubt;
};

Verdict LikelyConstant(const char* reason) { return {reason, reason}; }

// tf2onnx and Paddle2ONNX store scalars with the shape [1] or [1, 1, 1, 1].
Verdict JudgeOneNumber(Value weight, const std::vector<Use>& uses, const ExportRecord& record) {
  const std::string name = absl::AsciiStrToLower(weight.def()->name);
  const auto is_bias_of_one_output = [](const Use& use) {
    const Node* layer = LayerOfBias(use);
    return layer != nullptr &&
           (layer == use.node || layer->outputs[0].dim(layer->Is("MatMul") ? -1 : 1).Is(1));
  };
  const auto has = [&name](const char* word) { return absl::StrContains(name, word); };
  if (LooksLearnt(weight, uses) || has("bias") || has("readvariableop") || has("batchnorm") ||
      has("gamma") || has("beta") || std::ranges::any_of(uses, IsLayerWeight) ||
      std::ranges::any_of(uses, is_bias_of_one_output)) {
    return {};
  }
  const auto is_bound = [](const Use& use) {
    return IsOneOf(use.node->op_type, {"Max", "Min", "Clip", "Greater", "Less"});
  };
  if (std::ranges::all_of(uses, is_bound)) return {.reason = "a bound"};
  if (has("const")) return {.reason = "named as a buffer or constant"};
  // PyTorch writes a number of the code with no axes, so one with an axis is likely a parameter.
  return record.names_only_module_tensors ? Verdict{.doubt = "one number"}
                                          : LikelyConstant("one number");
}

// As in (image - mean) / deviation or image * inverse_std, before any layer.
bool NormalizesInput(const Use& use) {
  const Node& node = *use.node;
  if (!IsOneOf(node.op_type, {"Sub", "Div", "Mul", "Add"}) || use.slot > 1) return false;
  Value x = node.inputs[1 - use.slot];
  const Value operand = node.inputs[use.slot];
  // A product or a sum may as well be a learnt gain or table of positions, so there the name
  // counts.
  const std::string name = absl::AsciiStrToLower(operand.def()->name);
  const auto has = [&name](const char* word) { return absl::StrContains(name, word); };
  const bool is_per_channel = (has("mean") || has("std") || has("norm") || has("rescal")) &&
                              operand.has_rank() && operand.rank() >= 3 && x.has_rank() &&
                              x.rank() == 4 && Product(operand.shape()).constant().value_or(0) <= 4;
  const bool centers_or_divides =
      use.slot == 1 &&
      (node.Is("Sub") || node.Is("Div") || (node.Is("Mul") && ProducerIf(x, "Sub") != nullptr));
  if (!centers_or_divides && !is_per_channel) return false;
  for (int steps = 0; steps < 8 && Producer(x) != nullptr; ++steps) {
    if (!IsOneOf(Producer(x)->op_type, {"Sub", "Div", "Mul", "Add", "Cast", "Transpose", "Resize",
                                        "Reshape", "Unsqueeze", "Identity", "Pad"}))
      break;
    x = Producer(x)->inputs[0];
  }
  return Producer(x) == nullptr && x.def()->tensor == nullptr;
}

// Models that restore images or forecast series also undo the normalization on their output.
bool AreUsesOfInputStatistic(const std::vector<Use>& uses) {
  const auto may_undo = [](const Use& use) { return use.node->Is("Add") || use.node->Is("Mul"); };
  return std::ranges::any_of(uses, NormalizesInput) &&
         std::ranges::all_of(uses,
                             [&](const Use& use) { return NormalizesInput(use) || may_undo(use); });
}

Verdict JudgeTable(Value weight, const std::vector<Use>& uses) {
  constexpr int64_t kLongestLearntWave = 15;
  const Tensor& tensor = *weight.def()->tensor;
  const bool is_layers = std::ranges::any_of(uses, IsLayerWeight);
  const bool is_kernel = std::ranges::all_of(
      uses, [](const Use& use) { return use.slot == 1 && use.node->op_type.starts_with("Conv"); });
  // Whisper and Marian keep their sinusoidal positions in the weight of an embedding.
  const bool may_be_positions =
      !is_layers && (!IsNamedAsParameter(weight) || absl::StrContains(weight.def()->name, "pos"));
  const Table table = RecognizeTable(tensor, /*also_columns=*/may_be_positions);
  if (table == Table::kNone) return {};
  if (is_kernel && table == Table::kCounting)
    return {.reason = "a fixed kernel that counts from 0"};
  if (is_kernel && table == Table::kLongWaves) return {.reason = "a fixed Fourier basis or filter"};
  // A small filter may have learnt to be smooth, and a bias or gain may start as a ramp.
  const bool is_bias_or_gain =
      weight.rank() == 1 && (IsNamedAsParameter(weight) || std::ranges::any_of(uses, LayerOfBias));
  if (is_bias_or_gain ||
      (is_layers && table == Table::kWaves && tensor.dims.back() <= kLongestLearntWave))
    return {};
  return LikelyConstant("its values follow a formula");
}

Verdict JudgeValues(Value weight, const std::vector<Use>& uses, const ExportRecord& record) {
  const Tensor& tensor = *weight.def()->tensor;
  const auto is_state = [](const Use& use) { return IsFirstState(use.node->op_type, use.slot); };
  if (std::ranges::all_of(uses, is_state) && IsUniform(tensor))
    return LikelyConstant("the first state of a recurrent layer");
  if (std::ranges::none_of(uses, IsLayerWeight) && IsMask(tensor, uses)) return {.reason = "mask"};
  if (!LooksLearnt(weight, uses) && AreUsesOfInputStatistic(uses))
    return LikelyConstant("normalizes an input");
  if (ElementCount(tensor.dims) == 1) return JudgeOneNumber(weight, uses, record);
  return JudgeTable(weight, uses);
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
  return uses.empty() ? Verdict() : JudgeValues(weight, uses, record);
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
    if ((reason.empty() || reason == doubt) && !record.Of(weight).is_parameter &&
        !LooksLearnt(weight, uses))
      maybe_tables.push_back(weight);
  }
  // Converters give a fixed kernel a bias of zeros.
  const auto is_bias_of_fixed_kernel = [&found](const Use& use) {
    return use.slot == 2 && use.node->op_type.starts_with("Conv") &&
           found.contains(TraceWeight(use.node->inputs[1]).weight.def());
  };
  for (const Initializer& initializer : model.initializers) {
    const Value bias = initializer.value;
    const std::vector<Use> uses = bias.rank() == 1 ? all_uses.Of(bias) : std::vector<Use>();
    if (!uses.empty() && std::ranges::all_of(uses, is_bias_of_fixed_kernel) &&
        !record.Of(bias).is_parameter && IsUniform(*bias.def()->tensor))
      found[bias.def()] = "the bias of a fixed kernel";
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
