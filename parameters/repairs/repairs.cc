#include "parameters/repairs/repairs.h"

#include <algorithm>
#include <set>

#include "ir/proto.h"
#include "onnx_io/proto_walk.h"
#include "parameters/repairs/finders.h"

namespace onnxgrad {
namespace {

class Repairer {
 public:
  explicit Repairer(ModelFile& file) : model_(file.mutable_proto()), index_(file) {}

  absl::Status Run(const Plan& plan) {
    for (const auto& [repair, notes] : plan) {
      if (repair.kind == WeightRepair::kTie) continue;
      if (index_.Initializers(repair.source).empty()) return Misfit(repair);
      if (repair.kind == WeightRepair::kShare) {
        Share(repair);
        continue;
      }
      ASSIGN_OR_RETURN(onnx::TensorProto tensor, NewTensor(repair));
      for (const auto& [key, value] : notes) {
        onnx::StringStringEntryProto& entry = *tensor.add_metadata_props();
        entry.set_key(key);
        entry.set_value(value);
      }
      std::set<onnx::GraphProto*> homes;
      for (const FileIndex::Stored& source : index_.Initializers(repair.source))
        homes.insert(source.graph);
      for (onnx::GraphProto* graph : homes) AddInitializer(*graph, tensor);
      RETURN_IF_ERROR(Rewire(repair));
    }
    DeleteReplaced();
    return absl::OkStatus();
  }

 private:
  static absl::Status Misfit(const WeightRepair& repair) {
    return BadFile("the manifest's repair of ", Quote(repair.name),
                   " does not fit the model. Generate the artifacts again.");
  }

  absl::StatusOr<onnx::TensorProto> NewTensor(const WeightRepair& repair) const {
    if (repair.kind == WeightRepair::kSplit) {
      // Large elements are not in the proto, which only says where they lie.
      onnx::TensorProto copy = *index_.Initializers(repair.source)[0].proto;
      copy.set_name(repair.name);
      copy.clear_metadata_props();
      return copy;
    }
    const TensorPtr weight = index_.FloatTensorOf(repair.source);
    const std::optional<int64_t> count = ElementCount(repair.shape);
    if (repair.kind != WeightRepair::kZeroBias || weight == nullptr || !count ||
        *count > ElementCount(weight->dims))
      return Misfit(repair);
    return TensorToProto(*MakeTensor(weight->dtype, repair.shape, Contents(*count, {0})),
                         repair.name);
  }

  void AddInitializer(onnx::GraphProto& graph, const onnx::TensorProto& tensor) const {
    constexpr int64_t kFirstWithUnlistedInitializers = 4;
    *graph.add_initializer() = tensor;
    if (model_.ir_version() >= kFirstWithUnlistedInitializers || &graph != &model_.graph()) return;
    onnx::ValueInfoProto& input = *graph.add_input();
    input.set_name(tensor.name());
    *input.mutable_type() = TypeToProto(TensorType(
        static_cast<DType>(tensor.data_type()), Shape(tensor.dims().begin(), tensor.dims().end())));
  }

  absl::Status Rewire(const WeightRepair& repair) {
    constexpr int kBias = 2;
    // TorchScript's Identity under the new tensor's name.
    for (const onnx::NodeProto* copy : index_.Producers(repair.name)) replaced_nodes_.insert(copy);
    for (const auto& [output, slot] : repair.readers) {
      if (index_.Producers(output).empty()) return Misfit(repair);
      for (onnx::NodeProto* node : index_.Producers(output)) {
        if (slot == kBias && node->input_size() == kBias) node->add_input();
        if (slot < 0 || slot >= node->input_size()) return Misfit(repair);
        node->set_input(slot, repair.name);
      }
    }
    return absl::OkStatus();
  }

  void Share(const WeightRepair& repair) {
    for (const FileIndex::Read& read : index_.Readers(repair.name))
      read.node->set_input(read.slot, repair.source);
    replaced_names_.insert(repair.name);
    // Both branches must see the source.
    const FileIndex::Stored& source = index_.Initializers(repair.source)[0];
    if (source.graph == &model_.graph() || replaced_tensors_.contains(source.proto)) return;
    AddInitializer(*model_.mutable_graph(), *source.proto);
    for (const FileIndex::Stored& inner : index_.Initializers(repair.source))
      replaced_tensors_.insert(inner.proto);
  }

  void DeleteReplaced() {
    const auto stays = [this](const auto& item) { return !replaced_names_.contains(item.name()); };
    ForEachGraph(*model_.mutable_graph(), [&](onnx::GraphProto& graph, const onnx::GraphProto*) {
      KeepIf(*graph.mutable_node(),
             [this](const onnx::NodeProto& node) { return !replaced_nodes_.contains(&node); });
      KeepIf(*graph.mutable_initializer(), [&](const onnx::TensorProto& tensor) {
        return stays(tensor) && !replaced_tensors_.contains(&tensor);
      });
      KeepIf(*graph.mutable_input(), stays);
      KeepIf(*graph.mutable_value_info(), stays);
    });
  }

  onnx::ModelProto& model_;
  FileIndex index_;
  std::set<const onnx::NodeProto*> replaced_nodes_;
  std::set<const onnx::TensorProto*> replaced_tensors_;
  std::set<std::string> replaced_names_;
};

}  // namespace

absl::StatusOr<Repairs> RepairWeights(ModelFile& file) {
  Repairs repairs;
  const auto make = [&](const Plan& plan) {
    for (const PlannedRepair& planned : plan) repairs.made.push_back(planned.repair);
    return plan.empty() ? absl::OkStatus() : Repairer(file).Run(plan);
  };
  // Sharing comes first, so that a split serves both branches.
  RETURN_IF_ERROR(make(FindCacheBranchCopies(file, repairs.unpaired)));
  FileIndex index(file);
  // Where an exporter left traces of its merges, those are all the merges.
  Plan plan = FindDynamoRepairs(index);
  if (plan.empty()) plan = FindTorchScriptMerges(index);
  if (plan.empty()) plan = FindUnmarkedMerges(index);
  RETURN_IF_ERROR(make(plan));
  return repairs;
}

absl::Status RepeatRepairs(ModelFile& file, const std::vector<WeightRepair>& repairs) {
  Plan shares;
  Plan others;
  for (const WeightRepair& repair : repairs)
    (repair.kind == WeightRepair::kShare ? shares : others).push_back({repair});
  for (const Plan* plan : {&shares, &others}) {
    if (!plan->empty()) RETURN_IF_ERROR(Repairer(file).Run(*plan));
  }
  return absl::OkStatus();
}

}  // namespace onnxgrad
