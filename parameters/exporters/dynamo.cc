// The dynamo exporter records the module's parameters in the graph's metadata, the tensors from
// which it folded an initializer in that initializer's, and each node's call in the node's.

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "parameters/exporter.h"
#include "parameters/names.h"
#include "parameters/weight_products.h"

namespace onnxgrad {
namespace {

using Kind = Provenance::Kind;

constexpr char kFoldedFrom[] = "pkg.onnxscript.optimizer.folded_from";

std::string ValueOr(const Metadata& metadata, const char* key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : found->second;
}

// The strings of a Python list.
std::vector<std::string> QuotedWords(absl::string_view text) {
  std::vector<std::string> words;
  bool inside = false;
  for (const absl::string_view part : absl::StrSplit(text, '\'')) {
    if (inside) words.emplace_back(part);
    inside = !inside;
  }
  return words;
}

// Each parameter's name, and the placeholder that stands for it in calls. The signature has lines
// such as "p_fc_bias: PARAMETER target='fc.bias'", or in older versions entries such as
// "kind=<InputKind.PARAMETER: 2>, arg=TensorArgument(name='p_fc_bias'), target='fc.bias'".
std::map<std::string, std::string> ReadSignature(const std::string& signature) {
  std::map<std::string, std::string> placeholders;
  for (const absl::string_view line : absl::StrSplit(signature, '\n')) {
    for (const absl::string_view entry : absl::StrSplit(line, "InputSpec(")) {
      const std::vector<std::string> words = QuotedWords(entry);
      if (!absl::StrContains(entry.substr(0, entry.find('\'')), "PARAMETER") || words.empty())
        continue;
      placeholders[words.back()] =
          words.size() > 1 ? words[0] : std::string(entry.substr(0, entry.find(':')));
    }
  }
  return placeholders;
}

// "permute" for "permute_3": a folded tensor is named after the ATen operator that computed it.
std::string Stem(const std::string& name) {
  const size_t end = name.find_last_not_of("0123456789");
  return end != std::string::npos && name[end] == '_' ? name.substr(0, end) : name;
}

// The call in the module's code that a node stems from.
struct Call {
  std::string module;
  std::string function;
  std::set<std::string> arguments;
};

Call ReadCall(const onnx::NodeProto& node) {
  Call call;
  for (const auto& entry : node.metadata_props()) {
    if (entry.key() == "pkg.torch.onnx.name_scopes") {
      const std::vector<std::string> scopes = QuotedWords(entry.value());
      if (!scopes.empty()) call.function = Stem(scopes.back());
      if (scopes.size() > 1) call.module = scopes[scopes.size() - 2];
    } else if (entry.key() == "pkg.torch.onnx.fx_node") {
      for (const absl::string_view word :
           absl::StrSplit(entry.value(), absl::ByAnyChar(" ,()[]"))) {
        if (absl::StartsWith(word, "%")) call.arguments.emplace(word.substr(1));
      }
    }
  }
  return call;
}

class DynamoReader {
 public:
  DynamoReader(const ImportedModel& model, ExportRecord& record)
      : model_(model),
        record_(record),
        placeholders_(ReadSignature(
            ValueOr(model.metadata, "pkg.torch.export.ExportedProgram.graph_signature"))) {}

  void Read(const onnx::GraphProto& graph, const std::vector<const Node*>& nodes) {
    for (const onnx::NodeProto& node : graph.node()) {
      Call call = ReadCall(node);
      if (!call.function.empty()) calls_[node.name()] = std::move(call);
    }
    if (!calls_.empty() || !placeholders_.empty()) Recognize();
    for (const onnx::ValueInfoProto& info : graph.value_info()) {
      for (const auto& entry : info.metadata_props()) {
        if (entry.key() == kFoldedFrom) folded_from_[info.name()] = entry.value();
      }
    }
    for (const Initializer& initializer : model_.initializers) ReadInitializer(initializer);
    for (const Node* node : nodes) ReadNode(*node);

    std::set<std::string> present;
    for (const Initializer& initializer : model_.initializers) {
      present.insert(initializer.value.def()->name);
      const std::vector<std::string>& names = record_.Of(initializer.value).names;
      present.insert(names.begin(), names.end());
    }
    for (const auto& [name, placeholder] : placeholders_) {
      if (!present.contains(name)) TraceAbsent(name, placeholder);
    }
  }

 private:
  void Recognize() {
    record_.names_sources = true;
    record_.how_to_keep_apart = record_.how_to_keep_batch_norm = record_.how_not_to_fold =
        "Export with optimize=False.";
  }

  bool IsParameter(const std::string& name) const {
    return placeholders_.empty() ? IsOneOf(LeafOf(name), {"weight", "bias"})
                                 : placeholders_.contains(name);
  }

  void ReadInitializer(const Initializer& initializer) {
    const Value weight = initializer.value;
    const std::string kind =
        ValueOr(initializer.metadata, "pkg.torch.export.graph_signature.InputSpec.kind");
    // A quantizer leaves the float weight's value_info behind.
    const std::string plain = WithoutQuantizationSuffix(weight.def()->name);
    const bool is_quantized = plain != weight.def()->name;
    const std::vector<std::string> sources = QuotedWords(
        is_quantized ? folded_from_[plain] : ValueOr(initializer.metadata, kFoldedFrom));
    if (kind.empty() && sources.empty()) {
      if (placeholders_.contains(weight.def()->name))
        record_.weights[weight.def()].is_parameter = true;
      return;
    }
    Recognize();
    Provenance& provenance = record_.weights[weight.def()];
    if (!kind.empty()) {
      provenance = {.is_parameter = kind == "PARAMETER"};
      return;
    }
    std::ranges::copy_if(sources, std::back_inserter(provenance.names),
                         [this](const std::string& name) { return IsParameter(name); });
    if (!placeholders_.empty()) provenance.is_parameter = !provenance.names.empty();
    if (provenance.names.empty()) return;

    // "val" names the steps within one operator, such as the transposition in `linear`.
    const std::string stem = Stem(plain);
    const bool transposes = IsOneOf(stem, {"t", "permute", "transpose", "numpy_t"});
    const bool is_alone = provenance.names.size() == 1;
    if (is_alone && weight.rank() == 2 && (transposes || (stem == "val" && sources.size() == 1))) {
      provenance.kind = Kind::kCopy;
      provenance.transposed = true;
    } else if (IsOneOf(stem, {"val", "view", "_unsafe_view", "unsqueeze", "squeeze", "clone",
                              "_to_copy", "to", "type_as", "alias", "detach"})) {
      provenance.kind = is_alone ? Kind::kCopy : Kind::kRearranged;
    } else if (transposes ||
               IsOneOf(stem, {"slice", "select", "getitem", "split", "cat", "stack"})) {
      provenance.kind = Kind::kRearranged;
    } else {
      provenance.kind = Kind::kComputed;
    }
  }

  void ReadNode(const Node& node) {
    const auto found = calls_.find(node.name);
    if (found == calls_.end()) return;
    const Call& call = found->second;
    readers_of_module_[call.module].push_back(&node);
    for (const std::string& argument : call.arguments) readers_[argument].push_back(&node);

    const std::string own_weight = JoinName(call.module, "weight");
    if (const std::optional<WeightProduct> product = AsWeightProduct(node);
        product && call.function == "linear" && IsParameter(own_weight)) {
      Provenance& provenance = record_.weights[product->operand.weight.def()];
      if (provenance.kind == Kind::kUnknown && !provenance.is_parameter.has_value())
        provenance = {.names = {own_weight}, .transposed = !product->rows_are_outputs};
    }
    for (const Value weight : WeightsOf(node)) {
      Provenance& provenance = record_.weights[weight.def()];
      if (FoldsBatchNorm(node)) provenance.kind = Kind::kWithBatchNorm;
      // ONNX has the gates in another order than PyTorch.
      if (IsRecurrent(node) && !provenance.names.empty()) provenance.kind = Kind::kRearranged;
    }
  }

  bool FoldsBatchNorm(const Node& node) const {
    return (node.Is("Conv") || node.Is("ConvTranspose") || node.Is("Gemm")) &&
           absl::StrContains(calls_.at(node.name).function, "batch_norm");
  }

  static Values WeightsOf(const Node& node) {
    Values weights;
    for (const Value input : node.inputs) {
      const Value weight = TraceWeight(input).weight;
      if (weight && IsFloat(weight.dtype()) && weight.rank() > 0) weights.push_back(weight);
    }
    return weights;
  }

  std::string FirstName(Value weight) const {
    const std::vector<std::string>& names = record_.Of(weight).names;
    return names.empty() ? weight.def()->name : names[0];
  }

  bool IsArgument(Value weight, const Node& node) const {
    const auto placeholder = placeholders_.find(FirstName(weight));
    return placeholder != placeholders_.end() &&
           calls_.at(node.name).arguments.contains(placeholder->second);
  }

  // Finds out what took the place of a parameter that no initializer is made from.
  void TraceAbsent(const std::string& name, const std::string& placeholder) {
    const std::vector<const Node*>& callers = readers_[placeholder];
    for (const Node* node : callers) {
      if (!FoldsBatchNorm(*node)) continue;
      record_.absent[name] =
          Text("is gone: the export folded its BatchNorm into ", Quote(node->inputs[1].def()->name),
               ". ", record_.how_not_to_fold);
      return;
    }
    Value stand_in;
    for (const Node* node : callers.empty() ? readers_of_module_[ModuleOf(name)] : callers) {
      for (const Value weight : WeightsOf(*node)) {
        const bool is_namesake = LeafOf(FirstName(weight)) == LeafOf(name);
        if (!IsArgument(weight, *node)) {
          if (is_namesake || (!stand_in && !callers.empty())) stand_in = weight;
        } else if (is_namesake && callers.empty()) {
          // The module itself reads another's parameter: the two are tied.
          std::vector<std::string>& names = record_.weights[weight.def()].names;
          if (names.empty()) names.push_back(weight.def()->name);
          names.push_back(name);
          return;
        }
      }
    }
    RecordAbsence(name, stand_in, !callers.empty());
  }

  void RecordAbsence(const std::string& name, Value stand_in, bool was_used) {
    Provenance* provenance = stand_in ? &record_.weights[stand_in.def()] : nullptr;
    if (provenance != nullptr && IsNumberedName(stand_in.def()->name) &&
        !provenance->is_parameter.has_value() && provenance->kind != Kind::kCopy) {
      // Older versions fold without saying from what.
      provenance->kind = Kind::kRearranged;
      provenance->names.push_back(name);
    } else if (provenance != nullptr && provenance->is_parameter != false) {
      provenance->merged.push_back(name);
      record_.absent[name] = Text("was equal to ", record_.Label(stand_in),
                                  ", and the export merged the two. ", record_.how_to_keep_apart);
    } else if (was_used) {
      record_.dropped.push_back(name);
      record_.absent[name] = Text(
          "is gone: the export dropped it, as it does with a bias of zeros or a scale of ones. ",
          record_.how_not_to_fold);
    } else {
      record_.absent[name] = Text(
          "is gone: the export dropped it. Leave it out if the model's outputs do not use it. "
          "Otherwise: ",
          record_.how_not_to_fold);
    }
  }

  const ImportedModel& model_;
  ExportRecord& record_;
  std::map<std::string, std::string> placeholders_;
  absl::flat_hash_map<std::string, std::string> folded_from_;
  absl::flat_hash_map<std::string, Call> calls_;                        // By the name of the node.
  absl::flat_hash_map<std::string, std::vector<const Node*>> readers_;  // By argument.
  absl::flat_hash_map<std::string, std::vector<const Node*>> readers_of_module_;
};

}  // namespace

Exporter DynamoExporter() {
  return {[](const ExportedFile& file, ExportRecord& record) {
    DynamoReader(file.model, record).Read(file.proto.graph(), file.nodes);
  }};
}

}  // namespace onnxgrad
