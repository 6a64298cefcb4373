#include "optim/in_place.h"

#include <algorithm>

#include "blocks/barrier.h"

namespace onnxgrad {
namespace {

bool IsView(const Node& node) { return node.Is("Reshape") || node.Is("Identity"); }

// These read an element before they write it. Any other may, alone or fused with its neighbours,
// read an element that it has overwritten.
bool IsElementwise(const Node& node) {
  return node.domain.empty() &&
         IsOneOf(node.op_type, {"Add", "Sub", "Mul", "Div", "Sqrt", "Cast", "Min", "Max", "Neg",
                                "Abs", "Sign", "Where"});
}

}  // namespace

bool IsSafeInPlace(const Values& before, const Values& after, size_t first_id) {
  const std::vector<const Node*> nodes = TopologicalOrder(after, nullptr, first_id);
  for (size_t i = 0; i < before.size(); ++i) {
    const std::vector<const Node*> earlier = TopologicalOrder({after[i]}, nullptr, first_id);
    ValueSet views = {before[i].def()};
    ValueSet derived = views;
    for (const Node* node : nodes) {
      const auto reads = [node](const ValueSet& values) {
        return std::ranges::any_of(Dependencies(*node),
                                   [&](Value input) { return values.contains(input.def()); });
      };
      if (!reads(derived)) continue;
      if (!IsView(*node) && !IsElementwise(*node)) return false;
      if (reads(views) && std::ranges::count(earlier, node) == 0) return false;
      if (IsView(*node) && reads(views)) views.insert(node->outputs[0].def());
      derived.insert(node->outputs[0].def());
    }
    // An old value that becomes another tensor's new one is copied at a time of the runtime's
    // choice.
    for (size_t other = 0; other < after.size(); ++other) {
      if (other != i && views.contains(after[other].def())) return false;
    }
  }
  return true;
}

Values AfterAllReads(const Values& after, Value signal) {
  Values copies;
  for (const Value value : after) copies.push_back(After(value, signal));
  for (const Value copy : copies) signal = After(signal, copy);
  for (Value& copy : copies) copy = After(copy, signal);
  return copies;
}

}  // namespace onnxgrad
