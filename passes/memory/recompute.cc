#include "passes/memory/recompute.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "base/text.h"
#include "blocks/barrier.h"
#include "ir/rewrite.h"
#include "ir/schedule.h"

namespace onnxgrad {
namespace {

class Recomputation {
 public:
  Recomputation(Arena& arena, NodeSet chosen) : arena_(arena), chosen_(std::move(chosen)) {}

  // Gets the backward nodes in the order of execution, and returns the outputs that replace theirs.
  Values Visit(const Node& node, const Node& original) {
    size_t depth = 0;
    for (const Value input : Dependencies(original)) {
      if (const auto found = depths_.find(Producer(input)); found != depths_.end()) {
        depth = std::max(depth, found->second + 1);
      }
    }
    depths_[&original] = depth;
    if (latest_gradient_) {
      for (const Value input : original.inputs) Rebuild(input);
    }
    Values inputs = node.inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (const Value rebuilt = Find(rebuilt_, original.inputs[i])) inputs[i] = rebuilt;
    }
    Values outputs = CopyWithInputs(arena_, node, inputs).outputs;
    if (depth >= deepest_ && IsActivation(outputs[0]) && !outputs[0].def()->omitted) {
      deepest_ = depth;
      latest_gradient_ = outputs[0];
      barrier_.reset();
    }
    return outputs;
  }

 private:
  using ValueMap = absl::flat_hash_map<const ValueDef*, Value>;

  static Value Find(const ValueMap& map, Value key) {
    const auto found = map.find(key.def());
    return found == map.end() ? Value() : found->second;
  }

  bool IsDue(Value value) const {
    return chosen_.contains(Producer(value)) && !rebuilt_.contains(value.def());
  }

  void Rebuild(Value wanted) {
    for (Values pending = {wanted}; !pending.empty();) {
      if (!IsDue(pending.back())) {
        pending.pop_back();
        continue;
      }
      const Node& node = *Producer(pending.back());
      const size_t waiting = pending.size();
      std::ranges::copy_if(node.inputs, std::back_inserter(pending),
                           [this](Value input) { return IsDue(input); });
      if (pending.size() == waiting) RunAgain(node);
    }
  }

  void RunAgain(const Node& node) {
    const Arena::Origin origin(arena_, Text(node.name, "/again"),
                               [&node] { return Describe(node); });
    Node twin = node;
    twin.name.clear();
    twin.generated = true;
    Values inputs = node.inputs;
    bool is_delayed = false;
    for (Value& input : inputs) {
      const Value later = Find(rebuilt_, input) ? Find(rebuilt_, input) : Find(delayed_, input);
      if (later) input = later;
      is_delayed |= static_cast<bool>(later);
    }
    if (!is_delayed) {
      Value& first =
          node.Is("DequantizeLinear") ? inputs[1] : *std::ranges::find_if(inputs, IsActivation);
      const ValueDef* kept = first.def();
      // A runtime would merge a plain copy of a node with the original, or run it too early.
      if (!barrier_) barrier_.emplace(latest_gradient_);
      delayed_[kept] = first = barrier_->Hold(first);
    }
    const Values& outputs = CopyWithInputs(arena_, twin, inputs).outputs;
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs[i].def()->name.clear();
      rebuilt_[node.outputs[i].def()] = outputs[i];
    }
  }

  Arena& arena_;
  NodeSet chosen_;
  ValueMap rebuilt_;
  ValueMap delayed_;
  absl::flat_hash_map<const Node*, size_t> depths_;  // Counted from the start of the backward pass.
  size_t deepest_ = 0;
  Value latest_gradient_;
  std::optional<LoweredBarrier> barrier_;  // Waits for that gradient.
};

}  // namespace

Values Recompute(Arena& arena, const Values& roots, const Values& forward, Rebuilt rebuilt) {
  NodeSet chosen = ChooseDequantizations(TopologicalOrder(forward, nullptr));
  if (chosen.empty() && rebuilt == Rebuilt::kNothing) return roots;
  const std::vector<const Node*> forward_nodes = ExecutionOrder(forward);
  const NodeSet in_forward(forward_nodes.begin(), forward_nodes.end());
  std::vector<const Node*> backward_nodes = ExecutionOrder(roots);
  std::erase_if(backward_nodes, [&](const Node* node) { return in_forward.contains(node); });

  chosen.merge(ChooseRecomputed(forward_nodes, backward_nodes, rebuilt));
  Recomputation recomputation(arena, std::move(chosen));
  Rewriter rewriter(arena, [&](const Node& node, const Node& original) {
    return node.scope == nullptr ? std::optional(recomputation.Visit(node, original))
                                 : std::nullopt;
  });
  for (const Node* node : backward_nodes) rewriter.Visit(*node);
  return rewriter.Mapped(roots);
}

}  // namespace onnxgrad
