#include "passes/memory/recompute_plan.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "ir/schema.h"
#include "passes/memory/footprint.h"

namespace onnxgrad {
namespace {

using Nodes = std::vector<const Node*>;

// For comparing plans, a size that is not pinned counts as a middling one.
double NominalBytes(Value value) {
  constexpr int64_t kMiddling = 128;
  double bytes = BitWidth(value.dtype()) / 8.0;
  for (const Dim& dim : value.type().shape.value_or(Shape())) {
    bytes *= static_cast<double>(dim.constant().value_or(kMiddling));
  }
  return bytes;
}

// Whether running the node again gives the same, and changes nothing else.
bool IsRepeatable(const Node& node) {
  const auto is_plain = [](Value output) {
    return IsTensor(output.type()) && !output.def()->contents;
  };
  const bool updates = node.Is("BatchNormalization") && node.outputs.size() > 1;
  return node.domain.empty() && node.outputs[0].arena()->schemas().Find(node) != nullptr &&
         !IsRandom(node) && !updates && Subgraphs(node).empty() && !node.Is("Shape") &&
         !node.Is("Size") && std::ranges::all_of(node.outputs, is_plain);
}

// A layer with weights costs much time for the memory that its output takes. Attention's products,
// between two activations, are the opposite. So is an adapter's, which widens a few columns.
bool IsCostly(const Node& node, const ValueSet& from_weights_alone) {
  constexpr int64_t kNarrow = 64;
  if (node.Is("MatMul") || node.Is("Gemm")) {
    return from_weights_alone.contains(node.inputs[1].def()) &&
           !AtMost(node.inputs[0].dim(-1),
                   std::min(kNarrow, node.outputs[0].dim(-1).constant().value_or(0) / 4));
  }
  return node.Is("Conv") || node.Is("ConvTranspose") || node.Is("Einsum") || node.Is("LSTM") ||
         node.Is("GRU") || node.Is("RNN");
}

class Planner {
 public:
  Planner(const Nodes& forward, const Nodes& backward) : forward_(forward), backward_(backward) {
    for (const Node* node : forward) {
      bool is_fixed = !IsRandom(*node);
      for (const Value input : Dependencies(*node)) {
        if (input.def()->tensor != nullptr) from_weights_alone_.insert(input.def());
        is_fixed &= from_weights_alone_.contains(input.def());
        ++readers_[input.def()];
      }
      if (!is_fixed) continue;
      for (const Value output : node->outputs) from_weights_alone_.insert(output.def());
    }
    // What follows the last layer is needed again at once.
    const auto is_costly = [this](const Node* node) {
      return IsCostly(*node, from_weights_alone_);
    };
    const auto last = std::find_if(forward.rbegin(), forward.rend(), is_costly);
    end_ = last == forward.rend() ? forward.size() : forward.rend() - last - 1;
  }

  // Keeps the outputs of costly layers, and the sums of a residual network, at which rebuilding
  // would otherwise not stop.
  NodeSet CheapNodes() const {
    return Choose([this](size_t index) {
      const Node& node = *forward_[index];
      const bool is_residual =
          node.Is("Add") &&
          std::ranges::all_of(node.inputs,
                              [&](Value x) {
                                return IsActivation(x) &&
                                       SameShape(x.type().shape, node.outputs[0].type().shape);
                              }) &&
          readers_.contains(node.outputs[0].def()) && readers_.at(node.outputs[0].def()) > 1;
      return is_residual || IsCostly(node, from_weights_alone_);
    });
  }

  // Cuts n layers into sqrt(n) stretches of like memory, and keeps what passes between them.
  NodeSet Stretches() const {
    double total = 0;
    double layers = 1;
    std::vector<double> before;
    for (const Node* node : forward_) {
      before.push_back(total);
      if (!IsView(*node) && !from_weights_alone_.contains(node->outputs[0].def()))
        total += NominalBytes(node->outputs[0]);
      layers += IsCostly(*node, from_weights_alone_) ? 1 : 0;
    }
    const double length = std::max(total / std::ceil(std::sqrt(layers)), 1.0);
    absl::flat_hash_map<const Node*, double> stretch_of;
    NodeSet crossing;
    for (size_t i = 0; i < forward_.size(); ++i) {
      const double stretch = stretch_of[forward_[i]] = std::floor(before[i] / length);
      for (const Value input : Dependencies(*forward_[i])) {
        const Node* producer = Producer(input);
        if (producer != nullptr && stretch_of[producer] != stretch) crossing.insert(producer);
      }
    }
    return Choose([&](size_t index) { return crossing.contains(forward_[index]); });
  }

  // The activations that wait for the backward pass if `recomputed` are run again.
  double KeptBytes(const NodeSet& recomputed) const {
    const NodeSet in_forward(forward_.begin(), forward_.end());
    Values pending;
    for (const Node* node : backward_)
      std::ranges::copy(Dependencies(*node), std::back_inserter(pending));
    ValueSet seen;
    double bytes = 0;
    while (!pending.empty()) {
      const Value value = pending.back();
      pending.pop_back();
      const Node* node = Producer(value);
      if (!in_forward.contains(node) || !seen.insert(value.def()).second) continue;
      if (recomputed.contains(node) || IsView(*node)) {
        std::ranges::copy(Dependencies(*node), std::back_inserter(pending));
      } else if (!from_weights_alone_.contains(value.def())) {
        bytes += NominalBytes(value);
      }
    }
    return bytes;
  }

 private:
  NodeSet Choose(const std::function<bool(size_t)>& keeps) const {
    NodeSet chosen;
    const auto is_chosen = [&](Value input) { return chosen.contains(Producer(input)); };
    const auto is_activation = [this](Value input) {
      return IsActivation(input) && !from_weights_alone_.contains(input.def());
    };
    for (size_t i = 0; i < end_; ++i) {
      const Node& node = *forward_[i];
      if (!IsRepeatable(node) || keeps(i)) continue;
      // A view of what is kept is free to keep.
      if (std::ranges::any_of(node.inputs, is_chosen) ||
          (!IsView(node) && std::ranges::any_of(node.inputs, is_activation))) {
        chosen.insert(&node);
      }
    }
    return chosen;
  }

  const Nodes& forward_;
  const Nodes& backward_;
  ValueSet from_weights_alone_;
  absl::flat_hash_map<const ValueDef*, size_t> readers_;
  size_t end_ = 0;
};

}  // namespace

bool IsActivation(Value value) {
  return value && IsFloat(value.dtype()) && IsTensor(value.type()) &&
         value.def()->tensor == nullptr && !(value.has_rank() && value.rank() == 0);
}

NodeSet ChooseDequantizations(const Nodes& forward) {
  constexpr double kLarge = 1 << 16;
  NodeSet chosen;
  NodeSet fixed;  // Computed from weights alone.
  const auto is_fixed = [&](Value x) {
    return !x || x.def()->tensor != nullptr || fixed.contains(Producer(x));
  };
  const auto is_chosen = [&](Value x) { return chosen.contains(Producer(x)); };
  for (const Node* node : forward) {
    if (!std::ranges::all_of(node->inputs, is_fixed) || !IsRepeatable(*node)) continue;
    fixed.insert(node);
    const bool starts = node->Is("DequantizeLinear") && IsFloat(node->inputs[1].dtype()) &&
                        NominalBytes(node->outputs[0]) >= kLarge;
    if (starts || std::ranges::any_of(node->inputs, is_chosen)) chosen.insert(node);
  }
  return chosen;
}

NodeSet ChooseRecomputed(const Nodes& forward, const Nodes& backward) {
  const Planner planner(forward, backward);
  NodeSet cheap = planner.CheapNodes();
  const double kept = planner.KeptBytes(cheap);
  if (kept <= planner.KeptBytes({}) / 2) return cheap;
  NodeSet stretches = planner.Stretches();
  return planner.KeptBytes(stretches) < kept ? stretches : cheap;
}

}  // namespace onnxgrad
