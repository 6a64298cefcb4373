// The dynamo exporter's optimizer keeps the first of equal initializers, and drops the bias of a
// Conv or Gemm if it is zero. Each node's recorded call still names the tensors that it was given.

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "parameters/fx_call.h"
#include "parameters/names.h"
#include "parameters/repairs/finders.h"
#include "parameters/uses.h"

namespace onnxgrad {
namespace {

int64_t IntAttribute(const onnx::NodeProto& node, const char* name, int64_t otherwise) {
  const auto found = std::ranges::find(node.attribute(), name, &onnx::AttributeProto::name);
  return found == node.attribute().end() ? otherwise : found->i();
}

bool IsConstantArgument(const std::string& argument) {
  const std::string function = FunctionOf(argument);
  return !argument.starts_with('%') || argument.starts_with("%c_") || function.ends_with("_like") ||
         function.starts_with("new_") || function.starts_with("scalar_tensor") ||
         IsOneOf(function, {"zeros", "ones", "full", "eye", "lift_fresh_copy"});
}

class DynamoPlanner {
 public:
  explicit DynamoPlanner(FileIndex& index)
      : index_(index), tensors_(ReadModuleTensors(index.proto().graph())) {
    for (const auto& [argument, tensor] : tensors_) by_name_[tensor.name] = tensor;
    for (const std::string& name : index.initializer_names()) {
      for (const std::string& source : SourcesOf(name)) present_.insert(source);
    }
  }

  Plan Run() && {
    if (tensors_.empty()) return {};
    for (onnx::NodeProto* node : index_.nodes()) {
      const std::optional<FxCall> call = ReadFxCall(*node);
      if (!call) continue;
      for (int slot = 0; slot < node->input_size(); ++slot) {
        if (index_.FloatTensorOf(node->input(slot)) != nullptr) Visit({node, slot}, *call);
      }
      RestoreBias(*node, *call);
    }
    return std::move(plan_);
  }

 private:
  using Notes = std::map<std::string, std::string>;

  // The module's tensors that the initializer is, or was folded from.
  std::vector<std::string> SourcesOf(const std::string& initializer) const {
    if (by_name_.contains(initializer)) return {initializer};
    std::vector<std::string> sources = QuotedWords(index_.Note(initializer, kFoldedFromKey));
    std::erase_if(sources, [this](const std::string& name) { return !by_name_.contains(name); });
    return sources;
  }

  void Visit(const FileIndex::Read& read, const FxCall& call) {
    const std::string& stored = read.node->input(read.slot);
    const std::vector<std::string> sources = SourcesOf(stored);
    const std::optional<std::string> argument = call.ArgumentAt(*read.node, read.slot);
    const auto is_passed = [&](const std::string& passed) {
      return tensors_.contains(passed) && std::ranges::count(sources, tensors_.at(passed).name) > 0;
    };
    if (argument ? is_passed(*argument) : std::ranges::any_of(call.arguments, is_passed)) return;
    if (argument && tensors_.contains(*argument)) {
      const ModuleTensor& tensor = tensors_.at(*argument);
      // Older versions fold without saying from what. The first reader then owns the result.
      const bool is_anonymous =
          !by_name_.contains(stored) && index_.Note(stored, kFoldedFromKey).empty();
      if (!is_anonymous || owners_.emplace(stored, tensor.name).first->second != tensor.name)
        SplitOff(read, call, tensor);
    } else if (sources.empty()) {
      return;
    } else if (argument ? IsConstantArgument(*argument) : IsExportersOwn(read, call)) {
      Split(read, "", "val_0", {{kInputKindKey, "CONSTANT_TENSOR"}});
    } else if (const std::optional<std::string> twin = AbsentTwin(sources, call);
               twin && argument && *argument != Text("%", stored)) {
      // The argument was folded from the module's own parameter, and then merged.
      Split(read, *twin, FunctionOf(*argument) + "_0", FoldedFrom({*twin}));
    }
  }

  // Such as a recurrent layer's first state of zeros, or a scalar within an activation.
  bool IsExportersOwn(const FileIndex::Read& read, const FxCall& call) const {
    if (IsFirstState(read.node->op_type(), read.slot)) {
      const std::vector<std::string> states =
          absl::StrSplit(call.Argument(1), absl::ByAnyChar("[],"), absl::SkipEmpty());
      return std::ranges::all_of(states, IsConstantArgument);
    }
    const auto is_constant_or_computed = [this](const std::string& argument) {
      return IsConstantArgument(argument) || !index_.Producers(argument.substr(1)).empty();
    };
    return index_.TensorOf(read.node->input(read.slot))->dims.empty() &&
           std::ranges::all_of(call.arguments, is_constant_or_computed);
  }

  // The parameter of the calling module that the file lacks, and that is called as the source is.
  std::optional<std::string> AbsentTwin(const std::vector<std::string>& sources,
                                        const FxCall& call) const {
    const std::string name = JoinName(call.module, LeafOf(sources[0]));
    const bool is_absent = by_name_.contains(name) && !present_.contains(name);
    return sources.size() == 1 && is_absent ? std::optional(name) : std::nullopt;
  }

  static Notes FoldedFrom(const std::vector<std::string>& sources) {
    return {{kFoldedFromKey, Text("['", absl::StrJoin(sources, "', '"), "']")}};
  }

  static Notes KindOf(const ModuleTensor& tensor) {
    return {{kInputKindKey, tensor.is_parameter ? "PARAMETER" : "BUFFER"}};
  }

  void SplitOff(const FileIndex::Read& read, const FxCall& call, const ModuleTensor& tensor) {
    const std::string& op = read.node->op_type();
    if (call.function == "linear" && op == "MatMul") {
      Split(read, tensor.name, "val_0", FoldedFrom({tensor.name}));  // Transposed.
    } else if (call.function == "group_norm" && op != "GroupNormalization") {
      Split(read, tensor.name, "unsqueeze_0", FoldedFrom({tensor.name}));
    } else {
      Split(read, tensor.name, tensor.name, KindOf(tensor));
    }
  }

  // Readers of one stored tensor that mean the same `owner` get the same new initializer.
  void Split(const FileIndex::Read& read, const std::string& owner, const std::string& wanted_name,
             Notes notes) {
    const std::string& stored = read.node->input(read.slot);
    const auto [entry, is_new] = splits_.try_emplace({stored, owner, wanted_name}, plan_.size());
    if (is_new) {
      plan_.push_back({{.kind = WeightRepair::kSplit,
                        .name = index_.ReserveName(wanted_name),
                        .source = stored},
                       std::move(notes)});
    }
    plan_[entry->second].repair.readers.push_back(ReaderOf(read));
  }

  void RestoreBias(onnx::NodeProto& node, const FxCall& call) {
    constexpr int kBias = 2;
    const std::string& op = node.op_type();
    if (node.input_size() != kBias || !IsOneOf(op, {"Conv", "ConvTranspose", "Gemm"})) return;
    const auto bias = tensors_.find(call.ArgumentAt(node, kBias).value_or(""));
    const TensorPtr weight = index_.FloatTensorOf(node.input(1));
    if (bias == tensors_.end() || !bias->second.is_parameter ||
        present_.contains(bias->second.name) || weight == nullptr || weight->dims.size() < 2)
      return;
    const int64_t groups = IntAttribute(node, "group", 1);
    if (groups < 1 || groups > weight->dims[0]) return;
    const int64_t size = op == "ConvTranspose" ? weight->dims[1] * groups
                         : op == "Conv" || IntAttribute(node, "transB", 0) != 0 ? weight->dims[0]
                                                                                : weight->dims[1];
    const auto [entry, is_new] = splits_.try_emplace({"", bias->second.name, ""}, plan_.size());
    if (is_new) {
      plan_.push_back({{.kind = WeightRepair::kZeroBias,
                        .name = index_.ReserveName(bias->second.name),
                        .source = node.input(1),
                        .shape = {size}},
                       KindOf(bias->second)});
    }
    plan_[entry->second].repair.readers.push_back(ReaderOf({&node, kBias}));
  }

  FileIndex& index_;
  ModuleTensors tensors_;
  std::map<std::string, ModuleTensor> by_name_;
  std::set<std::string> present_;  // The module's tensors that some initializer is made from.
  std::map<std::string, std::string> owners_;
  std::map<std::tuple<std::string, std::string, std::string>, size_t> splits_;  // Into the plan.
  Plan plan_;
};

}  // namespace

Plan FindDynamoRepairs(FileIndex& index) { return DynamoPlanner(index).Run(); }

}  // namespace onnxgrad
