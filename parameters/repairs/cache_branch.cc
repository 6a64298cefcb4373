// A merged decoder holds the network twice, in the branches of an If on `use_cache_branch`. Only
// the branch without a cache trains, so the other must read the same initializers.

#include <algorithm>

#include "base/dtype.h"
#include "parameters/repairs/finders.h"
#include "parameters/tensor_values.h"

namespace onnxgrad {
namespace {

struct BranchWeight {
  std::string name;
  TensorPtr tensor;
  std::string reader;  // The name of the first node that reads it.
};
using BranchWeights = std::vector<BranchWeight>;

// In the order of their first reading.
BranchWeights WeightsReadBy(const FileIndex& branch, const FileIndex& whole) {
  BranchWeights weights;
  for (const onnx::NodeProto* node : branch.nodes()) {
    for (int slot = 0; slot < node->input_size(); ++slot) {
      const std::string& name = node->input(slot);
      const FileIndex::Read& first = branch.Readers(name)[0];
      if (first.node != node || first.slot != slot || !branch.Producers(name).empty()) continue;
      const TensorPtr tensor = (branch.Initializers(name).empty() ? whole : branch).TensorOf(name);
      if (tensor != nullptr && tensor->dims.size() >= (IsFloat(tensor->dtype) ? 1U : 2U))
        weights.push_back({name, tensor, node->name()});
    }
  }
  return weights;
}

onnx::GraphProto* BranchOf(onnx::NodeProto& choice, const char* name) {
  for (onnx::AttributeProto& attribute : *choice.mutable_attribute()) {
    if (attribute.name() == name && attribute.has_g()) return attribute.mutable_g();
  }
  return nullptr;
}

void PairBranches(const FileIndex& whole, const FileIndex& with_cache, const FileIndex& plain,
                  Plan& plan, std::map<std::string, std::string>& unpaired) {
  const BranchWeights trained = WeightsReadBy(plain, whole);
  BranchWeights open = trained;  // Those that the branch with a cache has no counterpart of yet.
  BranchWeights copies = WeightsReadBy(with_cache, whole);
  std::erase_if(copies, [&](const BranchWeight& copy) {
    return std::erase_if(open, [&](const BranchWeight& own) { return own.name == copy.name; }) > 0;
  });
  const auto is_unique = [&whole](const std::string& name) {
    return whole.Initializers(name).size() == 1 && whole.Producers(name).empty() &&
           !whole.IsGraphOutput(name);
  };
  BranchWeights strays;
  for (const BranchWeight& copy : copies) {
    const auto is_equal = [&](const BranchWeight& own) {
      return is_unique(copy.name) && is_unique(own.name) && AreEqual(*own.tensor, *copy.tensor);
    };
    const auto is_same_layer = [&](const BranchWeight& own) {
      return !own.reader.empty() && own.reader == copy.reader && is_equal(own);
    };
    // Equal weights of several layers pair up by their readers' names, or else in their order.
    auto found = std::ranges::find_if(open, is_same_layer);
    if (found == open.end()) found = std::ranges::find_if(open, is_equal);
    const auto shared = std::ranges::find_if(trained, [&](const BranchWeight& own) {
      return found == open.end() ? is_equal(own) && !IsUniform(*own.tensor)
                                 : own.name == found->name;
    });
    if (found != open.end()) open.erase(found);
    if (shared == trained.end()) {
      strays.push_back(copy);
    } else {
      plan.push_back({{.kind = WeightRepair::kShare, .name = copy.name, .source = shared->name}});
    }
  }
  // A transposed, packed or otherwise quantized copy.
  for (const BranchWeight& own : open) {
    const auto stray = std::ranges::find_if(strays, [&](const BranchWeight& copy) {
      constexpr uint64_t kMostPacking = 8;
      const uint64_t one = copy.tensor->data.size();
      const uint64_t other = own.tensor->data.size();
      const bool are_matrices = copy.tensor->dims.size() > 1 && own.tensor->dims.size() > 1;
      return are_matrices ? std::max(one, other) <= kMostPacking * std::min(one, other)
                          : copy.tensor->dims == own.tensor->dims && copy.reader == own.reader;
    });
    if (stray != strays.end()) unpaired[own.name] = stray->name;
  }
}

}  // namespace

Plan FindCacheBranchCopies(ModelFile& file, std::map<std::string, std::string>& unpaired) {
  Plan plan;
  for (onnx::NodeProto& node : *file.mutable_proto().mutable_graph()->mutable_node()) {
    if (node.op_type() != "If" || node.input_size() != 1 || node.input(0) != "use_cache_branch")
      continue;
    onnx::GraphProto* with_cache = BranchOf(node, "then_branch");
    onnx::GraphProto* plain = BranchOf(node, "else_branch");
    if (with_cache == nullptr || plain == nullptr) continue;
    PairBranches(FileIndex(file), FileIndex(file, with_cache), FileIndex(file, plain), plan,
                 unpaired);
  }
  return plan;
}

}  // namespace onnxgrad
