// Of equal initializers the TorchScript exporter keeps one, and makes each other an Identity of it
// under the old name. Weights that were tied come out the same way once they are folded; ties.cc
// joins those again.

#include <algorithm>

#include "parameters/names.h"
#include "parameters/repairs/finders.h"
#include "parameters/tensor_values.h"

namespace onnxgrad {
namespace {

bool IsExportersCopy(const onnx::NodeProto& node) {
  return node.op_type() == "Identity" && node.name().starts_with("Identity_") &&
         node.input_size() == 1;
}

// A module that is called twice has its weight folded twice, and those copies stay one tensor.
class LayerCall {
 public:
  LayerCall(const FileIndex& index, const FileIndex::Read& read)
      : scope_(ModuleOfNode(read.node->name())),
        operation_(read.node->name().substr(read.node->name().rfind('/') + 1)),
        slot_(read.slot) {
    for (const FileIndex::Read& next : index.Readers(read.node->output(0))) {
      if (next.node->op_type() != "Add" || next.node->input_size() != 2) continue;
      const std::string& summand = next.node->input(1 - next.slot);
      if (summand.ends_with("bias")) bias_ = summand;
    }
  }

  // Within one module, fresh tensors are equal by their start, and others as they are the same.
  bool IsSameLayer(const LayerCall& first, bool is_fresh) const {
    if (!bias_.empty() && !first.bias_.empty()) return bias_ == first.bias_;
    return scope_ && first.scope_ && RepeatsModule(*scope_, *first.scope_) &&
           (!is_fresh || (operation_ == first.operation_ && slot_ == first.slot_));
  }

 private:
  std::optional<std::string> scope_;
  std::string operation_;
  int slot_;
  std::string bias_;  // That is added to the result.
};

class TorchScriptPlanner {
 public:
  explicit TorchScriptPlanner(FileIndex& index) : index_(index) {}

  Plan Run() && {
    for (onnx::NodeProto* node : index_.nodes()) {
      for (int slot = 0; slot < node->input_size() && !IsExportersCopy(*node); ++slot)
        Visit({node, slot});
    }
    return std::move(plan_);
  }

 private:
  struct Layer {
    LayerCall call;
    std::optional<size_t> split;  // Into the plan. None for the layer that keeps the tensor.
  };

  // The initializer that all nodes which define the name copy; else "".
  std::string SourceOf(const std::string& name) const {
    const std::vector<onnx::NodeProto*>& copies = index_.Producers(name);
    const auto copies_first = [&](const onnx::NodeProto* node) {
      return IsExportersCopy(*node) && node->input(0) == copies[0]->input(0);
    };
    if (copies.empty() || !std::ranges::all_of(copies, copies_first) ||
        index_.IsGraphOutput(name) || !index_.Initializers(name).empty())
      return "";
    return index_.FloatTensorOf(copies[0]->input(0)) == nullptr ? "" : copies[0]->input(0);
  }

  void Visit(const FileIndex::Read& read) {
    const std::string& name = read.node->input(read.slot);
    const std::string source = SourceOf(name);
    if (source.empty()) return;
    if (IsNumberedName(name)) {
      VisitFolded(read, source);
    } else if (named_.insert(name).second) {
      plan_.push_back({{.kind = WeightRepair::kSplit, .name = name, .source = source}});
    }
  }

  void VisitFolded(const FileIndex::Read& read, const std::string& source) {
    const auto [entry, is_new] = layers_.try_emplace(source);
    std::vector<Layer>& layers = entry->second;
    for (const FileIndex::Read& own : index_.Readers(source)) {
      if (is_new && !IsExportersCopy(*own.node)) layers.push_back({LayerCall(index_, own)});
    }
    const bool is_fresh = IsUniform(*index_.TensorOf(source));
    // The source has a parameter's name, and folding has led back to the same numbers.
    if (!is_fresh && !IsNumberedName(WithoutToolSuffixes(source))) return;
    const LayerCall call(index_, read);
    auto layer = std::ranges::find_if(
        layers, [&](const Layer& known) { return call.IsSameLayer(known.call, is_fresh); });
    if (layer == layers.end()) {
      layer = layers.insert(layers.end(), {call, plan_.size()});
      // The branches of a merged decoder number their copies apart, so a name may have two uses.
      const std::string& name = read.node->input(read.slot);
      const bool is_free = index_.Readers(name).size() == 1;
      plan_.push_back({{.kind = WeightRepair::kSplit,
                        .name = is_free ? name : index_.ReserveName(name),
                        .source = source}});
    }
    if (const std::optional<size_t> split = layer->split)
      plan_[*split].repair.readers.push_back(ReaderOf(read));
  }

  FileIndex& index_;
  absl::flat_hash_set<std::string> named_;
  absl::flat_hash_map<std::string, std::vector<Layer>> layers_;  // By the stored tensor.
  Plan plan_;
};

}  // namespace

Plan FindTorchScriptMerges(FileIndex& index) { return TorchScriptPlanner(index).Run(); }

}  // namespace onnxgrad
