// The dynamo exporter records the module's parameters in the graph's metadata, the tensors from
// which it folded an initializer in that initializer's, and each node's call in the node's.

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "parameters/exporter.h"
#include "parameters/fx_call.h"
#include "parameters/names.h"
#include "parameters/weight_products.h"

namespace onnxgrad {
namespace {

using Kind = Provenance::Kind;

std::string ValueOr(const Metadata& metadata, const char* key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : found->second;
}

// The tensors among the call's arguments, also those within lists.
std::vector<std::string> TensorArguments(const FxCall& call) {
  std::vector<std::string> tensors;
  for (const std::string& argument : call.arguments) {
    for (const absl::string_view word : absl::StrSplit(argument, absl::ByAnyChar(",()[]"))) {
      if (absl::StartsWith(word, "%")) tensors.emplace_back(word);
    }
  }
  return tensors;
}

// "val" names the steps within one operator, such as the transposition in `linear`.
bool Reshapes(const std::string& function) {
  return IsOneOf(function, {"val", "view", "_unsafe_view", "unsqueeze", "squeeze", "clone",
                            "_to_copy", "to", "type_as", "alias", "detach"});
}

bool Transposes(const std::string& function) {
  return IsOneOf(function, {"t", "permute", "transpose", "numpy_t"});
}

// Whether a step on the result is the same step on the elements of the parameters.
bool KeepsSteps(const std::string& function, bool has_one_parameter) {
  return Reshapes(function) || Transposes(function) || function.starts_with("scalar_tensor") ||
         IsOneOf(function, {"slice", "select", "getitem", "split", "cat", "stack"}) ||
         (has_one_parameter && IsOneOf(function, {"add", "sub", "rsub", "neg"}));
}

class DynamoReader {
 public:
  DynamoReader(const ImportedModel& model, ExportRecord& record) : model_(model), record_(record) {}

  void Read(const onnx::GraphProto& graph, const std::vector<const Node*>& nodes) {
    tensors_ = ReadModuleTensors(graph);
    for (const auto& [argument, tensor] : tensors_) {
      if (tensor.is_parameter) placeholders_[tensor.name] = argument;
    }
    for (const onnx::NodeProto& node : graph.node()) {
      if (std::optional<FxCall> call = ReadFxCall(node)) {
        call_names_.insert(call->name);
        calls_[node.name()] = *std::move(call);
      }
    }
    if (!calls_.empty() || !placeholders_.empty()) Recognize();
    for (const onnx::ValueInfoProto& info : graph.value_info()) {
      for (const auto& entry : info.metadata_props()) {
        if (entry.key() == kFoldedFromKey) folded_from_[info.name()] = entry.value();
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
    record_.how_to_keep_batch_norm = record_.how_not_to_fold = "Export with optimize=False.";
  }

  bool IsParameter(const std::string& name) const {
    return placeholders_.empty() ? IsOneOf(LeafOf(name), {"weight", "bias"})
                                 : placeholders_.contains(name);
  }

  void ReadInitializer(const Initializer& initializer) {
    const Value weight = initializer.value;
    const std::string kind = ValueOr(initializer.metadata, kInputKindKey);
    // A quantizer leaves the float weight's value_info behind.
    const std::string plain = WithoutToolSuffixes(weight.def()->name);
    const bool is_quantized = plain != weight.def()->name;
    const std::vector<std::string> sources = QuotedWords(
        is_quantized ? folded_from_[plain] : ValueOr(initializer.metadata, kFoldedFromKey));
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

    // A folded tensor is named after the function that computed it, and so are its sources.
    const std::string function = FunctionOf(plain);
    const bool is_alone = provenance.names.size() == 1;
    std::vector<std::string> steps = {function};
    for (const std::string& source : sources) {
      // A tensor that the model still computes has given no more than its shape.
      if (!IsParameter(source) && !IsBuffer(source) && !call_names_.contains(source))
        steps.push_back(FunctionOf(source));
    }
    const auto moves_only = [](const std::string& step) {
      return Reshapes(step) || Transposes(step);
    };
    if (!std::ranges::all_of(steps, [&](const auto& step) { return KeepsSteps(step, is_alone); })) {
      provenance.kind = Kind::kComputed;
    } else if (!is_alone || !std::ranges::all_of(steps, moves_only)) {
      provenance.kind = Kind::kRearranged;
    } else if (weight.rank() == 2 &&
               (Transposes(function) || (function == "val" && sources.size() == 1))) {
      provenance.kind = Kind::kCopy;
      provenance.transposed = true;
    } else {
      provenance.kind = Transposes(function) ? Kind::kRearranged : Kind::kCopy;
    }
  }

  bool IsBuffer(const std::string& name) const {
    return std::ranges::any_of(tensors_, [&](const auto& entry) {
      return !entry.second.is_parameter && entry.second.name == name;
    });
  }

  void ReadNode(const Node& node) {
    const auto found = calls_.find(node.name);
    if (found == calls_.end() || node.generated) return;
    const FxCall& call = found->second;
    readers_of_module_[call.module].push_back(&node);
    for (const std::string& argument : TensorArguments(call)) {
      readers_[argument].push_back(&node);
      if (!tensors_.contains(argument)) NoteIfRemoved(argument.substr(1), node);
    }
    if (const std::optional<WeightProduct> layer = AsWeightLayer(node)) ReadLayer(*layer, call);
    for (const Value weight : WeightsOf(node)) {
      Provenance& provenance = record_.weights[weight.def()];
      if (FoldsBatchNorm(node)) provenance.kind = Kind::kWithBatchNorm;
      // ONNX has the gates in another order than PyTorch.
      if (IsRecurrent(node) && !provenance.names.empty()) provenance.kind = Kind::kRearranged;
    }
    // A BatchNorm without parameters shows only in its statistics.
    if (FoldsBatchNorm(node) && call.UpdatesStatistics() && call.Argument(1) == "None" &&
        tensors_.contains(call.Argument(3)))
      RecordFoldedBatchNorm(tensors_.at(call.Argument(3)).name, node);
  }

  void ReadLayer(const WeightProduct& layer, const FxCall& call) {
    const std::string own_weight = JoinName(call.module, "weight");
    const bool is_lookup = layer.kind == LayerKind::kEmbedding;
    if (!IsParameter(own_weight) || (is_lookup && call.function != "embedding")) return;
    Provenance& provenance = record_.weights[layer.operand.weight.def()];
    if (call.function == "linear" && provenance.kind == Kind::kUnknown &&
        !provenance.is_parameter.has_value())
      provenance = {.names = {own_weight}, .transposed = !layer.rows_are_outputs};
    if (is_lookup || call.function == "linear")
      (is_lookup ? provenance.embeddings : provenance.linear_layers).insert(call.module);
  }

  // The optimizer removes a sum with 0 and a product with 1, and keeps one of two calls whose
  // inputs have become the same. All that is left is an argument that no node computes.
  void NoteIfRemoved(const std::string& result, const Node& reader) {
    if (call_names_.contains(result) || model_.values.contains(result)) return;
    const std::string function = FunctionOf(result);
    const bool is_arithmetic = IsOneOf(function, {"add", "sub", "mul", "div"});
    if (is_arithmetic) lost_arithmetic_.insert(calls_.at(reader.name).module);
    for (const Value input : reader.inputs) {
      const auto before =
          Producer(input) == nullptr ? calls_.end() : calls_.find(Producer(input)->name);
      if (before == calls_.end()) continue;
      const FxCall& call = before->second;
      if (is_arithmetic) lost_arithmetic_.insert({call.module, ModuleOf(call.module)});
      if (call.function == function && IsParameter(JoinName(call.module, "weight")))
        lost_layers_.insert(ModuleOf(call.module));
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
           std::ranges::count(TensorArguments(calls_.at(node.name)), placeholder->second) > 0;
  }

  // The stored input that a parameter such as "lstm.weight_hh_l1" went into. Each layer is a node.
  static Value RecurrentWeight(const std::string& name, std::vector<const Node*> callers) {
    std::erase_if(callers, [](const Node* node) { return !IsRecurrent(*node); });
    const std::vector<std::string> words = absl::StrSplit(LeafOf(name), '_');
    size_t layer = 0;
    if (words.size() < 3 || !absl::SimpleAtoi(absl::StripPrefix(words[2], "l"), &layer) ||
        layer >= callers.size())
      return {};
    const size_t slot = words[0] == "bias" ? 3 : words[1] == "ih" ? 1 : 2;
    return TraceWeight(View(*callers[layer]).x(slot)).weight;
  }

  // Finds out what took the place of a parameter that no initializer is made from.
  void TraceAbsent(const std::string& name, const std::string& placeholder) {
    const std::vector<const Node*>& callers = readers_[placeholder];
    for (const Node* node : callers) {
      if (!FoldsBatchNorm(*node)) continue;
      RecordFoldedBatchNorm(name, *node);
      return;
    }
    Value stand_in = RecurrentWeight(name, callers);
    if (stand_in) {
      RecordAbsence(name, stand_in, /*was_used=*/true);
      return;
    }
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
    const bool was_removed = IsOneOf(LeafOf(name), {"weight", "bias"})
                                 ? lost_layers_.contains(ModuleOf(ModuleOf(name)))
                                 : lost_arithmetic_.contains(ModuleOf(name));
    RecordAbsence(name, stand_in, !callers.empty() || was_removed);
  }

  void RecordFoldedBatchNorm(const std::string& name, const Node& layer) {
    const bool trained = calls_.at(layer.name).UpdatesStatistics();
    record_.absent[name] = {
        .explanation = Text("is gone: the export folded its BatchNorm",
                            trained ? ", which was in training mode," : "", " into ",
                            Quote(layer.inputs[1].def()->name), ". ", record_.how_not_to_fold),
        .was_used = true,
        .is_stood_in_for = !trained};
  }

  void RecordAbsence(const std::string& name, Value stand_in, bool was_used) {
    Provenance* provenance = stand_in ? &record_.weights[stand_in.def()] : nullptr;
    if (provenance != nullptr && IsNumberedName(stand_in.def()->name) &&
        !provenance->is_parameter.has_value() && provenance->kind != Kind::kCopy) {
      // Older versions fold without saying from what.
      provenance->kind = Kind::kRearranged;
      provenance->names.push_back(name);
    } else if (provenance != nullptr && provenance->is_parameter != false) {
      record_.absent[name] = {Text("was equal to ", record_.Label(stand_in),
                                   ", and the export merged the two. ", record_.how_not_to_fold),
                              /*was_used=*/true};
    } else if (was_used) {
      record_.absent[name] = {
          Text("is gone: the export dropped it, as it does with a factor of 1 or a summand of 0. ",
               record_.how_not_to_fold),
          /*was_used=*/true};
    } else {
      record_.absent[name] = {
          Text("is gone: the export dropped it. Leave it out if the model's outputs do not use it. "
               "Otherwise: ",
               record_.how_not_to_fold)};
    }
  }

  const ImportedModel& model_;
  ExportRecord& record_;
  ModuleTensors tensors_;
  std::map<std::string, std::string> placeholders_;  // The argument that stands for each parameter.
  std::set<std::string> call_names_;
  std::set<std::string> lost_arithmetic_;  // Modules that may have made such a removed call.
  std::set<std::string> lost_layers_;      // Modules of which a child's call was removed.
  absl::flat_hash_map<std::string, std::string> folded_from_;
  absl::flat_hash_map<std::string, FxCall> calls_;                      // By the name of the node.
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
