// The TorchScript exporter leaves no metadata. But it names each node after the modules that were
// being called ("/layers.0/mlp/mlp.0/MatMul"), and keeps the names of the weights that it does not
// fold, such as biases. Where neither settles a name, none is guessed.

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "parameters/exporter.h"
#include "parameters/names.h"
#include "parameters/weight_products.h"

namespace onnxgrad {
namespace {

using Kind = Provenance::Kind;
using Words = std::vector<std::string>;

Words Parts(const std::string& name) { return absl::StrSplit(name, '.', absl::SkipEmpty()); }

std::optional<std::string> ScopeOf(const Node& node) { return ModuleOfNode(node.name); }

bool IsSubsequence(const Words& part, const Words& whole) {
  auto next = part.begin();
  for (const std::string& word : whole) next += next != part.end() && *next == word ? 1 : 0;
  return next == part.end();
}

// The exporter's copy of an equal initializer. After the repairs, those of repeated calls are left.
bool IsCopy(const Node& node) { return node.Is("Identity") && node.name.starts_with("Identity_"); }

Value CopyIn(const WeightView& view) {
  return !view.steps.empty() && IsCopy(*Producer(view.steps.back())) ? view.steps.back() : Value();
}

std::string NameAsRead(const WeightView& view) {
  const Value copy = CopyIn(view);
  return WithoutToolSuffixes((copy ? copy : view.weight).def()->name);
}

class TorchScriptReader {
 public:
  explicit TorchScriptReader(ExportRecord& record) : record_(record) {}

  void Read(const std::vector<const Node*>& nodes) {
    for (const Node* node : nodes) Survey(*node);
    for (const Node* node : nodes) ReadNode(*node);
  }

 private:
  struct Scope {
    bool has_children = false;
    bool is_linear = true;  // It holds nothing but what an nn.Linear turns into.
    bool normalizes = false;
    std::set<const ValueDef*> matrices;
  };

  void Recognize() {
    record_.drops_without_trace = record_.names_only_module_tensors = true;
    record_.how_not_to_fold = "Export with do_constant_folding=False.";
  }

  void Survey(const Node& node) {
    const std::optional<std::string> scope = ScopeOf(node);
    for (const Value input : node.inputs) {
      const WeightView view = TraceWeight(input);
      if (!view.weight) continue;
      const std::string name = NameAsRead(view);
      if (name.starts_with("onnx::")) Recognize();
      if (scope) LearnModule(Parts(*scope), Parts(ModuleOf(name)));
      if (node.Is("Add") && name.ends_with("bias")) {
        for (const Value summand : node.inputs) {
          const Node* source = Producer(summand);
          if (source != nullptr && ScopeOf(*source) == scope) biases_[source] = name;
        }
      }
    }
    if (!scope) return;
    Recognize();
    for (std::string outer = *scope; !outer.empty();) {
      outer = ModuleOf(outer);
      if (std::exchange(scopes_[outer].has_children, true)) break;
    }
    // The name rather than the operator, as tools append to it for the nodes that they put there.
    const std::string operation = node.name.substr(node.name.rfind('/') + 1);
    Scope& facts = scopes_[*scope];
    facts.is_linear &= operation.starts_with("MatMul") || operation.starts_with("Add") ||
                       absl::StrContains(operation, "_output_") || node.Is("Cast");
    facts.normalizes |= node.Is("InstanceNormalization");
    if (const auto product = AsWeightProduct(node))
      facts.matrices.insert(product->operand.weight.def());
  }

  // A scope lacks the modules that were passed through but not called. A weight that kept its name
  // shows them, for its scope and the enclosing ones.
  void LearnModule(Words scope, Words module) {
    if (!IsSubsequence(scope, module)) return;
    while (!scope.empty() && scope.back() == module.back()) {
      modules_.emplace(absl::StrJoin(scope, "."), absl::StrJoin(module, "."));
      scope.pop_back();
      module.pop_back();
    }
  }

  std::string ModuleAt(const std::string& scope) const {
    for (std::string outer = scope; !outer.empty(); outer = ModuleOf(outer)) {
      if (const auto found = modules_.find(outer); found != modules_.end())
        return found->second + scope.substr(outer.size());
    }
    return scope;
  }

  // The name of the weight of a product; "" if it cannot be told.
  std::string LinearWeightName(const Node& node, const WeightProduct& product) const {
    if (const auto bias = biases_.find(&node); bias != biases_.end())
      return Text(bias->second.substr(0, bias->second.rfind("bias")), "weight");
    const std::optional<std::string> scope = ScopeOf(node);
    if (!scope) return "";
    const Scope& facts = scopes_.at(*scope);
    if (facts.has_children || !facts.is_linear || facts.matrices.size() != 1) return "";
    const std::string parent = ModuleOf(*scope);
    if (LeafOf(*scope) == "base_layer" || !scopes_.contains(JoinName(parent, "base_layer")))
      return JoinName(ModuleAt(*scope), "weight");
    // PEFT keeps its matrices in dictionaries, of which a scope shows only the adapter's name.
    const Node* before = Producer(product.x);
    const bool is_second = before != nullptr && AsWeightProduct(*before) &&
                           ModuleOf(ScopeOf(*before).value_or("")) == parent;
    return Text(ModuleAt(parent), is_second ? ".lora_B." : ".lora_A.",
                SplitRepetition(LeafOf(*scope)).first, ".weight");
  }

  void ReadNode(const Node& node) {
    const NodeView n = View(node);
    if (const std::optional<WeightProduct> product = AsWeightProduct(node)) {
      const std::string name = product->weight_is_left ? "" : LinearWeightName(node, *product);
      if (!name.empty()) {
        Found(product->operand, {.names = {name}, .transposed = !product->rows_are_outputs});
      } else if (!ScopeOf(node)) {
        // Nameless, but plainly a layer's weight.
        Found(product->operand, {});
      }
      return;
    }
    const std::optional<std::string> scope = ScopeOf(node);
    const auto found = [&](size_t slot, Kind kind, Words leaves) {
      for (std::string& leaf : leaves) leaf = JoinName(ModuleAt(scope.value_or("")), leaf);
      Found(TraceWeight(n.x(slot)), {.kind = kind, .names = scope ? leaves : Words()});
    };
    if (node.Is("Conv") && IsNumbered(n.x(1)) && IsNumbered(n.x(2))) {
      found(1, Kind::kWithBatchNorm, {"weight"});
      found(2, Kind::kWithBatchNorm, {"bias"});
    } else if (IsRecurrent(node)) {
      const auto of_layer = [&](const Words& stems) { return RecurrentNames(node, stems); };
      found(1, Kind::kRearranged, of_layer({"weight_ih"}));
      found(2, Kind::kRearranged, of_layer({"weight_hh"}));
      found(3, Kind::kRearranged, of_layer({"bias_ih", "bias_hh"}));
    } else if (node.Is("PRelu")) {
      found(1, Kind::kCopy, {"weight"});
    } else if (scope && scopes_.at(*scope).normalizes && (node.Is("Mul") || node.Is("Add"))) {
      found(1, Kind::kCopy, {node.Is("Mul") ? "weight" : "bias"});  // Of a GroupNorm.
    }
  }

  static Words RecurrentNames(const Node& node, const Words& stems) {
    Words names;
    for (const std::string& stem : stems) {
      const std::string name = Text(stem, "_l", SplitRepetition(node.name).second);
      names.push_back(name);
      if (View(node).String("direction") == "bidirectional") names.push_back(name + "_reverse");
    }
    return names;
  }

  static bool IsNumbered(Value value) {
    const WeightView view = TraceWeight(value);
    return view.weight && IsNumberedName(NameAsRead(view));
  }

  void Found(const WeightView& view, Provenance provenance) {
    if (view.weight && !CopyIn(view) && record_.Of(view.weight).kind == Kind::kUnknown)
      record_.weights[view.weight.def()] = std::move(provenance);
  }

  ExportRecord& record_;
  absl::flat_hash_map<std::string, Scope> scopes_;
  absl::flat_hash_map<std::string, std::string> modules_;  // By scope.
  absl::flat_hash_map<const Node*, std::string> biases_;   // Added to that node's output.
};

}  // namespace

Exporter TorchscriptExporter() {
  return {[](const ExportedFile& file, ExportRecord& record) {
    if (record.names_sources) return;
    record.names_only_module_tensors = file.proto.producer_name() == "pytorch";
    TorchScriptReader(record).Read(file.nodes);
  }};
}

}  // namespace onnxgrad
