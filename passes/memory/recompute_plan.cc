#include "passes/memory/recompute_plan.h"

#include <algorithm>
#include <numbers>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/tiles.h"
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
    if (!dim.constant() && absl::StrContains(dim.ToString(), kPackedTokens)) bytes *= kMiddling;
  }
  return bytes;
}

// Whether running the node again gives the same, and changes nothing else.
bool IsRepeatable(const Node& node) {
  const auto is_plain = [](Value output) {
    return IsTensor(output.type()) && !output.def()->contents;
  };
  if (IsTiled(node)) return true;
  const bool updates = node.Is("BatchNormalization") && node.outputs.size() > 1;
  return node.domain.empty() && node.outputs[0].arena()->schemas().Find(node) != nullptr &&
         !IsRandom(node) && !updates && Subgraphs(node).empty() && !node.Is("Shape") &&
         !node.Is("Size") && std::ranges::all_of(node.outputs, is_plain);
}

// A layer with weights costs much time for the memory that its output takes. So does tiled
// attention. A product of two activations is the opposite, and so is an adapter's, which widens a
// few columns.
bool IsCostly(const Node& node, const ValueSet& from_weights_alone) {
  constexpr int64_t kNarrow = 64;
  if (node.Is("MatMul") || node.Is("Gemm")) {
    return from_weights_alone.contains(node.inputs[1].def()) &&
           !AtMost(node.inputs[0].dim(-1),
                   std::min(kNarrow, node.outputs[0].dim(-1).constant().value_or(0) / 4));
  }
  return IsTiled(node) || node.Is("Conv") || node.Is("ConvTranspose") || node.Is("Einsum") ||
         node.Is("LSTM") || node.Is("GRU") || node.Is("RNN");
}

bool IsTiledAttention(const Node& node) {
  return node.domain == kInternalDomain && node.op_type == "TiledAttention";
}

// For comparing two layers with weights.
int64_t WorkForEachRow(const Node& layer) {
  return layer.inputs[0].dim(-1).constant().value_or(1) *
         layer.outputs[0].dim(-1).constant().value_or(1);
}

class Planner {
 public:
  Planner(const Nodes& forward, const Nodes& backward) : forward_(forward) {
    for (const Node* node : forward) {
      const size_t place = places_.size();
      places_[node] = place;
      bool is_fixed = !IsRandom(*node);
      for (const Value input : Dependencies(*node)) {
        if (input.def()->tensor != nullptr) from_weights_alone_.insert(input.def());
        is_fixed &= from_weights_alone_.contains(input.def());
        ++readers_[input.def()];
        last_reads_[input.def()] = place;
      }
      if (!is_fixed) continue;
      for (const Value output : node->outputs) from_weights_alone_.insert(output.def());
    }
    for (const Node* node : backward) {
      for (Value value : Dependencies(*node)) {
        if (places_.contains(Producer(value))) wanted_.push_back(value);
        while (Producer(value) != nullptr && IsView(*Producer(value)))
          value = Producer(value)->inputs[0];
        needed_.insert(value.def());
      }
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

  // Cuts the forward pass where the least passes, such as between two layers, and keeps only that.
  // The backward pass needs at most `most_bytes` from each stretch.
  NodeSet Stretches(double most_bytes, bool keeps_attention) const {
    std::vector<double> passing(forward_.size() + 1);  // To this node, or to later ones.
    for (size_t i = 0; i < forward_.size(); ++i) {
      for (const Value output : forward_[i]->outputs) {
        if (!last_reads_.contains(output.def())) continue;
        passing[i + 1] += Bytes(output);
        passing[last_reads_.at(output.def()) + 1] -= Bytes(output);
      }
    }
    std::partial_sum(passing.begin(), passing.end(), passing.begin());
    // The last layer before a cut need not run again, so of equal cuts the one after more work
    // wins.
    std::vector<int64_t> spared(passing.size());
    for (size_t i = 0; i < forward_.size(); ++i) {
      const Node& node = *forward_[i];
      spared[i + 1] = IsCostly(node, from_weights_alone_) ? WorkForEachRow(node) : spared[i];
    }
    const auto rank = [&](size_t place) { return std::pair(passing[place], -spared[place]); };

    std::vector<size_t> ends;  // Of each node's stretch.
    while (ends.size() < end_) {
      size_t next = ends.size() + 1;
      size_t cut = next;
      // A narrow place counts only in the second half, or stretches could be very short.
      for (double bytes = NeededBytes(*forward_[ends.size()]); next < end_;) {
        const bool is_early = bytes < most_bytes / 2;
        bytes += NeededBytes(*forward_[next]);
        if (bytes > most_bytes) break;
        ++next;
        if (is_early || rank(next) <= rank(cut)) cut = next;
      }
      ends.resize(next >= end_ ? end_ : cut, next >= end_ ? end_ : cut);
    }
    return Choose([&](size_t index) {
      if (keeps_attention && IsTiledAttention(*forward_[index])) return true;
      return std::ranges::any_of(forward_[index]->outputs, [&](Value output) {
        return last_reads_.contains(output.def()) && last_reads_.at(output.def()) >= ends[index];
      });
    });
  }

  NodeSet BestStretches(bool keeps_attention) const {
    constexpr int kLengths = 20;
    NodeSet best;
    double most_bytes = PeakBytes(best);
    double least = most_bytes;
    for (int i = 0; i < kLengths; ++i) {
      NodeSet stretches = Stretches(most_bytes /= std::numbers::sqrt2, keeps_attention);
      if (const double peak = PeakBytes(stretches); peak < least) {
        least = peak;
        best = std::move(stretches);
      }
    }
    return best;
  }

  // Follows one plan in the first half of the forward pass, and another in the second.
  NodeSet Halves(const NodeSet& first, const NodeSet& second) const {
    return Choose([&](size_t index) {
      return !(index < end_ / 2 ? first : second).contains(forward_[index]);
    });
  }

  // What is kept for the backward pass, and the most that it rebuilds in one go.
  double PeakBytes(const NodeSet& recomputed) const {
    std::vector<size_t> parents(forward_.size());
    std::iota(parents.begin(), parents.end(), 0);
    const auto root_of = [&parents](size_t place) {
      while (parents[place] != place) place = parents[place] = parents[parents[place]];
      return place;
    };
    std::vector<double> bytes(forward_.size());  // Of each connected group, at its last node.
    double most = 0;
    for (size_t i = 0; i < forward_.size(); ++i) {
      if (!recomputed.contains(forward_[i])) continue;
      bytes[i] = NeededBytes(*forward_[i]);
      for (const Value input : forward_[i]->inputs) {
        if (!recomputed.contains(Producer(input))) continue;
        const size_t group = root_of(places_.at(Producer(input)));
        if (group != i) bytes[i] += bytes[group];
        parents[group] = i;
      }
      most = std::max(most, bytes[i]);
    }
    return KeptBytes(recomputed) + most;
  }

 private:
  double Bytes(Value value) const {
    return from_weights_alone_.contains(value.def()) ? 0 : NominalBytes(value);
  }

  double NeededBytes(const Node& node) const {
    double bytes = 0;
    for (const Value output : node.outputs)
      bytes += needed_.contains(output.def()) ? Bytes(output) : 0;
    return bytes;
  }

  double KeptBytes(const NodeSet& recomputed) const {
    Values pending = wanted_;
    ValueSet seen;
    double bytes = 0;
    while (!pending.empty()) {
      const Value value = pending.back();
      pending.pop_back();
      const Node* node = Producer(value);
      if (!places_.contains(node) || !seen.insert(value.def()).second) continue;
      if (recomputed.contains(node) || IsView(*node)) {
        std::ranges::copy(Dependencies(*node), std::back_inserter(pending));
      } else {
        bytes += Bytes(value);
      }
    }
    return bytes;
  }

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
  absl::flat_hash_map<const Node*, size_t> places_;
  Values wanted_;    // What the backward pass reads.
  ValueSet needed_;  // The same, with each view replaced by what it shows.
  absl::flat_hash_map<const ValueDef*, size_t> last_reads_;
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

NodeSet ChooseRecomputed(const Nodes& forward, const Nodes& backward, Rebuilt rebuilt) {
  if (rebuilt == Rebuilt::kNothing) return {};
  const Planner planner(forward, backward);
  NodeSet best = planner.CheapNodes();
  if (rebuilt == Rebuilt::kCheapNodes) return best;
  // Stretches run the whole forward pass again, so they must gain clearly.
  constexpr double kClearGain = 0.75;
  // Attention costs much time, but its output may not take the gain away.
  constexpr double kMostKept = 0.25;
  const double bound = planner.PeakBytes(best) * kClearGain;
  if (NodeSet least = planner.BestStretches(false); planner.PeakBytes(least) < bound) {
    NodeSet faster = rebuilt != Rebuilt::kAttention ? planner.BestStretches(true) : least;
    const bool pays =
        planner.PeakBytes(faster) < std::min(bound, planner.PeakBytes({}) * kMostKept);
    best = std::move(pays ? faster : least);
  }
  return rebuilt == Rebuilt::kHalfOfLayers ? planner.Halves(best, planner.CheapNodes()) : best;
}

}  // namespace onnxgrad
