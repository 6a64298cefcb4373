#include "parameters/fx_call.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace onnxgrad {
namespace {

// The items of the tuple or list that starts `text`.
std::vector<std::string> Items(absl::string_view text) {
  std::vector<std::string> items(1);
  int depth = 0;
  for (const char c : text) {
    if ((c == ')' || c == ']') && --depth == 0) break;
    if (c == ',' && depth == 1) {
      items.emplace_back();
    } else if (c != ' ' && depth > 0) {
      items.back() += c;
    }
    if (c == '(' || c == '[') ++depth;
  }
  if (items.back().empty()) items.pop_back();
  return items;
}

// As in "%add : [num_users=1] = call_function[target=torch.ops.aten.add.Tensor](args = (%x, 1), ".
void ParseCall(absl::string_view text, FxCall& call) {
  constexpr absl::string_view kArguments = "(args = ";
  const size_t start = text.find(kArguments);
  if (!absl::StartsWith(text, "%") || start == absl::string_view::npos) return;
  call.name = std::string(text.substr(1, text.find(' ') - 1));
  call.arguments = Items(text.substr(start + kArguments.size()));
  if (FunctionOf(call.name) == "cat") call.arguments = Items(call.Argument(0));
}

// For each input of the operator, the position of the argument; -1 for a constant.
std::vector<int> ArgumentPositions(const std::string& function, const std::string& op) {
  if (function == "linear" && op == "Transpose") return {1};
  if (function == "linear" && op == "Add") return {2, 2};
  if (function == "addmm") return {1, 2, 0};
  if (function == "layer_norm" || function == "native_layer_norm" || function == "rms_norm") {
    if (op.ends_with("Normalization")) return {0, 2, 3};
  }
  if (function == "group_norm") {
    if (op == "InstanceNormalization") return {0, -1, -1};
    if (op == "GroupNormalization") return {0, 2, 3};
    if (op == "Mul") return {2, 2};
    if (op == "Add") return {3, 3};
  }
  return {};
}

// Whether the operator takes the function's arguments in their order.
bool KeepsOrder(const std::string& function, const std::string& op) {
  return (function == absl::AsciiStrToLower(op) &&
          IsOneOf(op, {"Add", "Sub", "Mul", "Div", "Pow", "MatMul", "PRelu", "Where"})) ||
         (function == "cat" && op == "Concat") || (function == "embedding" && op == "Gather") ||
         (IsOneOf(function, {"linear", "mm", "bmm"}) && IsOneOf(op, {"MatMul", "Gemm"})) ||
         (function.starts_with("conv") && op.starts_with("Conv")) ||
         (absl::StrContains(function, "batch_norm") && op == "BatchNormalization") ||
         (function == "instance_norm" && op == "InstanceNormalization") ||
         (function == "scaled_dot_product_attention" && op == "Attention") ||
         (function == "maximum" && op == "Max") || (function == "minimum" && op == "Min");
}

}  // namespace

std::string FxCall::Argument(size_t position) const {
  return position < arguments.size() ? arguments[position] : "";
}

std::optional<std::string> FxCall::ArgumentAt(const onnx::NodeProto& node, int slot) const {
  const auto at = [this](int position) {
    return position < 0 || Argument(position).empty() ? "None" : Argument(position);
  };
  const std::vector<int> positions = ArgumentPositions(function, node.op_type());
  if (slot < std::ssize(positions)) return at(positions[slot]);
  if (KeepsOrder(function, node.op_type())) return at(slot);
  const auto is_tensor = [](const std::string& text) { return text.starts_with('%'); };
  const bool is_unary =
      std::ranges::count_if(arguments, is_tensor) == 1 &&
      !IsOneOf(node.op_type(), {"Add", "Sub", "Mul", "Div", "Pow", "Expand", "CastLike", "Concat"});
  const bool rearranges =
      IsOneOf(function, {"view", "_unsafe_view", "expand", "repeat", "slice", "select"}) &&
      IsOneOf(node.op_type(), {"Reshape", "Expand", "Tile", "Slice", "Gather"});
  if (slot == 0 && is_tensor(Argument(0)) && (is_unary || rearranges)) return arguments[0];
  return std::nullopt;
}

bool FxCall::UpdatesStatistics() const {
  constexpr size_t kRunningMean = 3;
  constexpr size_t kTraining = 5;
  return absl::StrContains(function, "batch_norm") && Argument(kRunningMean).starts_with('%') &&
         (Argument(kTraining) == "True" || absl::StrContains(function, "with_update"));
}

std::optional<FxCall> ReadFxCall(const onnx::NodeProto& node) {
  FxCall call;
  for (const auto& entry : node.metadata_props()) {
    if (entry.key() == "pkg.torch.onnx.fx_node") ParseCall(entry.value(), call);
    if (entry.key() != "pkg.torch.onnx.name_scopes") continue;
    const std::vector<std::string> scopes = QuotedWords(entry.value());
    if (call.name.empty() && !scopes.empty()) call.name = scopes.back();
    if (scopes.size() > 1) call.module = scopes[scopes.size() - 2];
  }
  call.function = FunctionOf(call.name);
  return call.name.empty() ? std::nullopt : std::optional(call);
}

// The signature has lines such as "p_fc_bias: PARAMETER target='fc.bias'", or in older versions
// entries such as "kind=<InputKind.PARAMETER: 2>, arg=TensorArgument(name='p_fc_bias'),
// target='fc.bias'".
ModuleTensors ReadModuleTensors(const onnx::GraphProto& graph) {
  ModuleTensors tensors;
  for (const auto& item : graph.metadata_props()) {
    if (item.key() != "pkg.torch.export.ExportedProgram.graph_signature") continue;
    for (const absl::string_view line : absl::StrSplit(item.value(), '\n')) {
      for (const absl::string_view part : absl::StrSplit(line, "InputSpec(")) {
        const std::string entry(part.substr(0, part.find("OutputSpec(")));
        const std::vector<std::string> words = QuotedWords(entry);
        const std::string head = entry.substr(0, entry.find('\''));
        const bool is_parameter = absl::StrContains(head, "PARAMETER");
        if (words.empty() || absl::StrContains(head, "MUTATION") ||
            (!is_parameter && !absl::StrContains(head, "BUFFER")))
          continue;
        const std::string argument = words.size() > 1 ? words[0] : head.substr(0, head.find(':'));
        tensors[Text("%", argument)] = {words.back(), is_parameter};
      }
    }
  }
  return tensors;
}

std::string FunctionOf(const std::string& result) {
  const std::string name = result.starts_with('%') ? result.substr(1) : result;
  const size_t end = name.find_last_not_of("0123456789");
  return end != std::string::npos && name[end] == '_' ? name.substr(0, end) : name;
}

std::vector<std::string> QuotedWords(const std::string& text) {
  std::vector<std::string> words;
  bool inside = false;
  for (const absl::string_view part : absl::StrSplit(text, '\'')) {
    if (inside) words.emplace_back(part);
    inside = !inside;
  }
  return words;
}

}  // namespace onnxgrad
