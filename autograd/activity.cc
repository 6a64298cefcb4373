#include "autograd/activity.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "base/dtype.h"

namespace onnxgrad {
namespace {

using Edges = absl::flat_hash_map<const ValueDef*, absl::InlinedVector<const ValueDef*, 2>>;

bool HoldsReals(Value value) {
  return !IsTyped(value.type()) || IsFloat(value.dtype()) ||
         ToString(value.dtype()).starts_with("float");
}

// Whether a gradient passes between an input that has one and an output.
bool Passes(const Rule* rule, const Node& node, Value input, size_t index) {
  const Value output = node.outputs[index];
  if (rule != nullptr && rule->quantizes) return index == 0;
  if (HoldsReals(output)) return true;
  // Integers with a gradient are quantized values, and stay so unless they turn into indices.
  if (!HoldsReals(input)) {
    return QuantizedRange(output.dtype()) || output.dtype() == input.dtype() ||
           (node.Is("Cast") && IsInteger(output.dtype()));
  }
  // An operator without a rule may well be quantizing.
  return rule == nullptr &&
         (node.Is("BitCast") || (QuantizedRange(output.dtype()) && BitWidth(output.dtype()) <= 16));
}

class Flow {
 public:
  void AddNode(const Rule* rule, const Node& node) {
    const bool is_built_in = rule != nullptr && !rule->is_custom;
    if (is_built_in && node.Is("If")) {
      for (const Graph* branch : Subgraphs(node)) Connect(branch->outputs, 0, node.outputs, 0);
    } else if (is_built_in && node.Is("Loop")) {
      const Graph& body = Subgraph(node, "body");
      Connect(node.inputs, 2, body.inputs, 2);
      Connect(node.inputs, 2, node.outputs, 0);
      Connect(body.outputs, 1, body.inputs, 2);
      Connect(body.outputs, 1, node.outputs, 0);
    } else {
      Values inputs = node.inputs;
      for (const Graph* graph : Subgraphs(node))
        std::ranges::copy(graph->captures, std::back_inserter(inputs));
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (!inputs[i] || !IsDifferentiableInput(rule, i)) continue;
        for (size_t j = 0; j < node.outputs.size(); ++j) {
          if (Passes(rule, node, inputs[i], j)) Connect(inputs[i], node.outputs[j]);
        }
      }
    }
  }

  ValueSet Between(const Values& sources, const Values& outputs) {
    for (const Value source : sources) sources_.insert(source.def());
    const ValueSet varied = Reach(forward_, sources, [this](const ValueDef*, const ValueDef* to) {
      return !sources_.contains(to);
    });
    Values ends = outputs;
    std::erase_if(ends, [&](Value output) { return !varied.contains(output.def()); });
    return Reach(backward_, ends, [&](const ValueDef* from, const ValueDef* to) {
      return !sources_.contains(from) && varied.contains(to);
    });
  }

 private:
  void Connect(Value from, Value to) {
    forward_[from.def()].push_back(to.def());
    backward_[to.def()].push_back(from.def());
  }

  void Connect(const Values& from, size_t i, const Values& to, size_t j) {
    while (i < from.size() && j < to.size()) Connect(from[i++], to[j++]);
  }

  static ValueSet Reach(const Edges& edges, const Values& starts, const auto& may_step) {
    ValueSet reached;
    std::vector<const ValueDef*> pending;
    for (const Value start : starts) {
      if (reached.insert(start.def()).second) pending.push_back(start.def());
    }
    while (!pending.empty()) {
      const ValueDef* from = pending.back();
      pending.pop_back();
      const auto found = edges.find(from);
      if (found == edges.end()) continue;
      for (const ValueDef* to : found->second) {
        if (may_step(from, to) && reached.insert(to).second) pending.push_back(to);
      }
    }
    return reached;
  }

  Edges forward_;
  Edges backward_;
  ValueSet sources_;
};

}  // namespace

bool IsDifferentiableInput(const Rule* rule, size_t index) {
  if (rule == nullptr) return true;
  const std::vector<size_t>& listed = rule->differentiable_inputs;
  return rule->apply && (listed.empty() || std::ranges::count(listed, index) > 0);
}

Activity::Activity(const Rules& rules, const Values& outputs, const Values& sources,
                   const Graph* scope, const std::function<bool(const Node&)>& blocks,
                   size_t first_id) {
  const std::vector<const Node*> all = AllNodes(outputs, scope, first_id);
  Flow flow;
  for (const Node* node : all) {
    if (!blocks || !blocks(*node)) flow.AddNode(rules.Find(*node), *node);
  }
  active_ = flow.Between(sources, outputs);

  ValueSet starts;
  for (const Value source : sources) starts.insert(source.def());
  for (const Node* node : all) {
    const auto passes_on = [&](Value output) {
      return IsActive(output) && !starts.contains(output.def());
    };
    if (std::ranges::none_of(node->outputs, passes_on)) continue;
    active_nodes_.insert(node);
    nodes_.push_back(node);
  }
}

}  // namespace onnxgrad
