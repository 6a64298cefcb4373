#include "passes/memory/footprint.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "base/dim.h"
#include "ir/schedule.h"

namespace onnxgrad {

bool IsView(const Node& node) {
  return node.Is("Reshape") || node.Is("Flatten") || node.Is("Squeeze") || node.Is("Unsqueeze") ||
         node.Is("Identity");
}

std::optional<uint64_t> ExactBytes(Value value) {
  const std::optional<Ints> dims = StaticDims(value.type().shape);
  return dims && !value.type().is_sequence ? ByteSize(value.dtype(), *dims) : std::nullopt;
}

std::optional<uint64_t> PeakBytes(const Values& roots) {
  struct Buffer {
    uint64_t size = 0;
    size_t first_step = 0;
    size_t last_step = 0;
  };
  const std::vector<const Node*> order = ExecutionOrder(roots);
  std::vector<Buffer> buffers(1);  // The first stands for inputs and weights.
  absl::flat_hash_map<const ValueDef*, size_t> homes;
  for (size_t step = 0; step < order.size(); ++step) {
    const Node& node = *order[step];
    for (const Value input : Dependencies(node)) buffers[homes[input.def()]].last_step = step;
    for (const Value output : node.outputs) {
      const size_t home = IsView(node) ? homes[node.inputs[0].def()] : buffers.size();
      homes[output.def()] = home;
      if (IsView(node)) continue;
      const std::optional<uint64_t> size = output.def()->omitted ? 0 : ExactBytes(output);
      if (!size) return std::nullopt;
      buffers.push_back({*size, step, step});
    }
  }
  for (const Value root : roots) buffers[homes[root.def()]].last_step = order.size();

  std::vector<uint64_t> changes(order.size() + 2);
  for (const Buffer& buffer : buffers) {
    changes[buffer.first_step] += buffer.size;
    changes[buffer.last_step + 1] -= buffer.size;
  }
  uint64_t live = 0;
  uint64_t peak = 0;
  for (const uint64_t change : changes) peak = std::max(peak, live += change);
  return peak;
}

}  // namespace onnxgrad
