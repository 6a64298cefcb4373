// tf2onnx keeps one of several equal initializers and leaves no trace of the others, so layers
// that start with equal biases or scales share one. Tools that simplify a model do the same.

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "base/text.h"
#include "onnx_io/proto_structure.h"
#include "parameters/fx_call.h"
#include "parameters/names.h"
#include "parameters/repairs/finders.h"
#include "parameters/tensor_values.h"

namespace onnxgrad {
namespace {

// The part that a tensor plays in one layer. A layer that is applied twice has one such place.
struct Place {
  std::string kernel;  // The layer's weight, if it has one.
  std::string scope;   // Else what the names of its nodes start with.
  std::string role;    // "bias", "weight" and so on.
};

class UnmarkedPlanner {
 public:
  explicit UnmarkedPlanner(FileIndex& index)
      : index_(index), is_tf2onnx_(index.proto().producer_name() == "tf2onnx") {}

  Plan Run() && {
    for (const std::string& name : index_.initializer_names()) {
      if (index_.Readers(name).size() < 2) continue;
      const TensorPtr tensor = index_.FloatTensorOf(name);
      // Layers that share other numbers than a fresh start are tied, unless tf2onnx merged them.
      if (tensor != nullptr && !tensor->dims.empty() && (is_tf2onnx_ || IsUniform(*tensor)))
        SplitByPlace(name);
    }
    return std::move(plan_);
  }

 private:
  static bool IsProduct(const onnx::NodeProto& node) {
    return IsOneOf(node.op_type(), {"MatMul", "Gemm", "Conv", "ConvTranspose"}) &&
           node.input_size() >= 2;
  }

  // The node that computes the value, but for its layout.
  const onnx::NodeProto* ProducerBehindLayout(std::string value) const {
    constexpr int kMostSteps = 8;
    for (int step = 0; step < kMostSteps && !index_.Producers(value).empty(); ++step) {
      const onnx::NodeProto* node = index_.Producers(value)[0];
      if (!IsOneOf(node->op_type(), {"Reshape", "Transpose", "Squeeze", "Identity"}) ||
          node->input_size() == 0)
        return node;
      value = node->input(0);
    }
    return nullptr;
  }

  std::optional<Place> AtKernel(const onnx::NodeProto& product) const {
    std::string kernel = product.input(1);
    for (const onnx::NodeProto* view : index_.Producers(kernel)) {
      if (view->input_size() > 0) kernel = view->input(0);
    }
    if (index_.Initializers(kernel).empty()) return std::nullopt;
    return Place{.kernel = kernel, .role = "bias"};
  }

  std::optional<Place> PlaceOf(const std::string& name, const FileIndex::Read& read) const {
    const onnx::NodeProto& node = *read.node;
    const std::string& op = node.op_type();
    if (IsProduct(node) && read.slot == 2) return AtKernel(node);
    if (op == "Add" && node.input_size() == 2) {
      const onnx::NodeProto* layer = ProducerBehindLayout(node.input(1 - read.slot));
      if (layer != nullptr && IsProduct(*layer)) return AtKernel(*layer);
    }
    const size_t scope_end = node.name().rfind('/');
    if (scope_end == std::string::npos) return std::nullopt;
    const std::string scope = ModuleOfNode(node.name()).value_or(node.name().substr(0, scope_end));
    const std::vector<std::string> roles = {"weight", "bias", "running_mean", "running_var"};
    if (op.ends_with("Normalization") && read.slot >= 1 && read.slot <= std::ssize(roles))
      return Place{.scope = scope, .role = roles[read.slot - 1]};
    // A norm that is spelled out. The tensor's name tells a variable from a constant.
    const bool is_variable = absl::StrContains(name, "ReadVariableOp") ||
                             IsOneOf(LeafOf(WithoutToolSuffixes(name)), {"weight", "bias"});
    if (!is_variable || !IsOneOf(op, {"Mul", "Add", "Sub"})) return std::nullopt;
    return Place{.scope = scope, .role = op == "Mul" ? "weight" : "bias"};
  }

  void SplitByPlace(const std::string& name) {
    std::vector<std::pair<Place, std::optional<size_t>>> places;  // With the index into the plan.
    for (const FileIndex::Read& read : index_.Readers(name)) {
      const std::optional<Place> place = PlaceOf(name, read);
      if (!place || (place->kernel.empty() && !IsUniform(*index_.TensorOf(name)))) continue;
      const std::optional<std::string> module = ModuleOfNode(read.node->name());
      auto known = std::ranges::find_if(places, [&](const auto& entry) {
        const Place& first = entry.first;
        return place->kernel == first.kernel && place->role == first.role &&
               (module ? RepeatsModule(place->scope, first.scope) : place->scope == first.scope);
      });
      if (places.empty()) {
        places.emplace_back(*place, std::nullopt);
        continue;
      }
      if (known == places.end()) {
        known = places.insert(places.end(), {*place, plan_.size()});
        const std::string wanted = JoinName(module.value_or(NodeName(*read.node)), place->role);
        plan_.push_back(
            {{.kind = WeightRepair::kSplit, .name = index_.ReserveName(wanted), .source = name}});
      }
      if (const std::optional<size_t> split = known->second)
        plan_[*split].repair.readers.push_back(ReaderOf(read));
    }
  }

  FileIndex& index_;
  bool is_tf2onnx_;
  Plan plan_;
};

}  // namespace

Plan FindUnmarkedMerges(FileIndex& index) {
  // PyTorch's exporters mark their merges, so their other shared tensors are truly shared. A tool
  // that has simplified a TorchScript export shows by the shapes that it added.
  const auto has_call = [](const onnx::NodeProto* node) { return ReadFxCall(*node).has_value(); };
  const onnx::ModelProto& proto = index.proto();
  if ((proto.producer_name() == "pytorch" && proto.graph().value_info().empty()) ||
      std::ranges::any_of(index.nodes(), has_call))
    return {};
  return UnmarkedPlanner(index).Run();
}

}  // namespace onnxgrad
