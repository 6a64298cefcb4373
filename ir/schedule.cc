#include "ir/schedule.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"

namespace onnxgrad {
namespace {

struct Vertex {
  const Node* node = nullptr;
  absl::InlinedVector<size_t, 2> inputs;
  size_t depth = 0;  // The length of the longest path that ends here.
  bool is_leaf = true;
};

// Depth-first from each leaf, the shallowest leaf first.
std::vector<Vertex> Walk(const Values& roots, bool deep_inputs_first) {
  std::vector<Vertex> vertices;
  absl::flat_hash_map<const Node*, size_t> indices;
  const auto depth_of = [&vertices](size_t index) { return vertices[index].depth; };
  for (const Node* node : TopologicalOrder(roots, nullptr)) {
    Vertex vertex{.node = node};
    for (const Value input : Dependencies(*node)) {
      if (Producer(input) == nullptr) continue;
      Vertex& source = vertices[vertex.inputs.emplace_back(indices.at(Producer(input)))];
      source.is_leaf = false;
      vertex.depth = std::max(vertex.depth, source.depth + 1);
    }
    // The walk takes inputs from the back.
    std::ranges::stable_sort(vertex.inputs, {}, depth_of);
    if (!deep_inputs_first) std::ranges::reverse(vertex.inputs);
    indices[node] = vertices.size();
    vertices.push_back(std::move(vertex));
  }

  std::vector<size_t> stack;
  for (size_t i = vertices.size(); i-- > 0;) {
    if (vertices[i].is_leaf) stack.push_back(i);
  }
  std::ranges::stable_sort(stack, std::greater(), depth_of);
  std::vector<Vertex> order;
  std::vector<bool> entered(vertices.size());
  while (!stack.empty()) {
    Vertex& top = vertices[stack.back()];
    if (top.inputs.empty()) {
      order.push_back(top);
      stack.pop_back();
      continue;
    }
    const size_t input = top.inputs.back();
    top.inputs.pop_back();
    if (!entered[input]) stack.push_back(input);
    entered[input] = true;
  }
  return order;
}

}  // namespace

Schedule ScheduleForFile(const Values& roots) {
  Schedule schedule;
  for (const Vertex& vertex : Walk(roots, /*deep_inputs_first=*/false)) {
    (vertex.is_leaf ? schedule.leaves : schedule.inner).push_back(vertex.node);
  }
  std::ranges::reverse(schedule.leaves);
  return schedule;
}

std::vector<const Node*> ExecutionOrder(const Values& roots) {
  std::vector<const Node*> order;
  for (const Vertex& vertex : Walk(roots, /*deep_inputs_first=*/true)) order.push_back(vertex.node);
  return order;
}

}  // namespace onnxgrad
