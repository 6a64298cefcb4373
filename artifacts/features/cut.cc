#include "artifacts/features/cut.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "passes/free_batch/examples.h"

namespace onnxgrad {
namespace {

// In multiply-adds. A kept byte counts for more than reading it takes, since users have little
// room.
constexpr double kCostOfKeptByte = 500;
constexpr double kCostOfHashedByte = 10;
constexpr double kLeastGain = 4e5;  // A run of one more model takes about as long.

// Of the work behind the cut, which goes forward once and backward twice.
constexpr double kLeastShare = 0.75;

// Rough sizes for one example, where a size that only the run knows counts as 32.
class Estimates {
 public:
  explicit Estimates(Dim batch) : batch_(std::move(batch)) {}

  double Bytes(Value x) const { return Elements(x) * BitWidth(x.dtype()) / 8; }
  double Work(const Node& node) const { return Elements(node.outputs[0]) * TermsPerElement(node); }

  double TermsPerElement(const Node& node) const {
    const auto is_kind = [&node](const char* word) {
      return absl::StrContains(node.op_type, word);
    };
    const NodeView n = View(node);
    if (is_kind("Conv")) {
      const Value kernel = n.x(node.Is("QLinearConv") ? 3 : 1);
      return kernel ? Elements(kernel) / Size(kernel.dim(0)) : 1;
    }
    const bool is_layer = std::ranges::any_of(
        std::initializer_list{"MatMul", "Gemm", "Attention", "LSTM", "GRU", "RNN"}, is_kind);
    return is_layer && n.x() ? Size(n.x().dim(-1)) : 1;
  }

 private:
  double Size(const Dim& dim) const {
    constexpr int64_t kOpenSize = 32;
    const Dim each = !dim.constant() && IsMultiple(dim, batch_) ? FloorDiv(dim, batch_) : dim;
    return static_cast<double>(std::max<int64_t>(each.constant().value_or(kOpenSize), 1));
  }

  double Elements(Value x) const {
    double count = 1;
    for (const Dim& dim : x.type().shape.value_or(Shape())) count *= Size(dim);
    return count;
  }

  Dim batch_;
};

// Whether the node gives the same results in each run, and in training as in evaluation.
bool IsRepeatable(const Node& node) {
  const bool is_known =
      IsOneOf(node.domain, {"", "ai.onnx.ml", kInternalDomain}) ||
      (node.domain == kMicrosoftDomain && !absl::StrContains(node.op_type, "Dropout"));
  const auto has_repeatable_nodes = [](const Graph* graph) {
    return std::ranges::all_of(TopologicalOrder(graph->outputs, graph),
                               [](const Node* inner) { return IsRepeatable(*inner); });
  };
  return is_known && !node.call && !IsRandom(node) &&
         !(node.Is("BatchNormalization") && View(node).Int("training_mode") != 0) &&
         std::ranges::all_of(Subgraphs(node), has_repeatable_nodes);
}

// The frozen nodes from the first layers on, in order. What precedes those, such as the masks and
// the lookup of tokens, is cheap, and each half of the model computes it.
std::vector<const Node*> CostlyFrozenNodes(const std::vector<const Node*>& nodes,
                                           const Values& inputs, const Values& changing,
                                           const Estimates& estimates) {
  constexpr double kFewestTermsOfLayer = 8;
  const ValueSet trained = SetOf(changing);
  ValueSet frozen = SetOf(inputs);
  ValueSet of_data = frozen;
  ValueSet costly;
  std::vector<const Node*> chosen;
  for (const Node* node : nodes) {
    const Values operands = Dependencies(*node);
    const auto is_frozen = [&](Value x) {
      return (frozen.contains(x.def()) || x.def()->tensor) && !trained.contains(x.def());
    };
    const auto reads = [&operands](const ValueSet& set) {
      return std::ranges::any_of(operands, [&set](Value x) { return set.contains(x.def()); });
    };
    if (!IsRepeatable(*node) || !std::ranges::all_of(operands, is_frozen)) continue;
    frozen.merge(SetOf(node->outputs));
    if (!reads(of_data)) continue;
    of_data.merge(SetOf(node->outputs));
    if (!reads(costly) && estimates.TermsPerElement(*node) < kFewestTermsOfLayer) continue;
    costly.merge(SetOf(node->outputs));
    chosen.push_back(node);
  }
  return chosen;
}

}  // namespace

std::optional<Cut> FindCut(const Values& roots, const Values& inputs, const Values& changing,
                           const Dim& batch, const std::function<bool(Value)>& may_keep) {
  const Estimates estimates(batch);
  const std::vector<const Node*> nodes = TopologicalOrder(roots, nullptr);
  absl::flat_hash_map<const ValueDef*, int> readers_left;
  double work_left = 0;
  for (const Value root : roots) ++readers_left[root.def()];
  for (const Node* node : nodes) {
    work_left += estimates.Work(*node);
    for (const Value x : Dependencies(*node)) ++readers_left[x.def()];
  }

  double saved = 0;
  for (const Value input : inputs) saved -= kCostOfHashedByte * estimates.Bytes(input);
  Values alive;
  std::optional<Cut> best;
  for (const Node* node : CostlyFrozenNodes(nodes, inputs, changing, estimates)) {
    saved += estimates.Work(*node);
    work_left -= estimates.Work(*node);
    for (const Value x : Dependencies(*node)) --readers_left[x.def()];
    alive.insert(alive.end(), node->outputs.begin(), node->outputs.end());
    std::erase_if(alive, [&](Value x) { return readers_left[x.def()] == 0; });
    double gain = saved;
    for (const Value x : alive) gain -= kCostOfKeptByte * estimates.Bytes(x);
    const bool pays = gain >= kLeastGain && saved >= kLeastShare * work_left;
    if (pays && (!best || gain > best->gain) && std::ranges::all_of(alive, may_keep))
      best = Cut{alive, gain};
  }
  return best;
}

}  // namespace onnxgrad
