#include "onnx_io/proto_structure.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "base/limits.h"
#include "base/status.h"
#include "ir/schema.h"

namespace onnxgrad {
namespace {

// What the node reads: its inputs, and the names that its subgraphs do not define themselves.
std::vector<std::string> Reads(const onnx::NodeProto& node) {
  std::vector<std::string> names(node.input().begin(), node.input().end());
  for (const onnx::AttributeProto& attribute : node.attribute()) {
    if (!attribute.has_g()) continue;
    const onnx::GraphProto& graph = attribute.g();
    std::set<std::string> free;
    for (const auto& inner : graph.node()) {
      for (std::string& name : Reads(inner)) free.insert(std::move(name));
    }
    for (const auto& output : graph.output()) free.insert(output.name());
    for (const auto& input : graph.input()) free.erase(input.name());
    for (const auto& initializer : graph.initializer()) free.erase(initializer.name());
    for (const auto& inner : graph.node()) {
      for (const std::string& output : inner.output()) free.erase(output);
    }
    names.insert(names.end(), free.begin(), free.end());
  }
  return names;
}

struct Size {
  size_t nodes = 0;
  int graph_depth = 0;
  int call_depth = 0;
};

class Measurer {
 public:
  explicit Measurer(const FunctionTable& functions) : functions_(functions) {}

  // `around` is what encloses the nodes; it keeps the recursion within the limits.
  absl::StatusOr<Size> Measure(const NodeProtos& nodes, const Size& around) {
    Size size;
    for (const onnx::NodeProto& node : nodes) {
      ++size.nodes;
      for (const onnx::AttributeProto& attribute : node.attribute()) {
        if (!attribute.has_g()) continue;
        RETURN_IF_ERROR(Check(node, around, {.graph_depth = 1}));
        ASSIGN_OR_RETURN(const Size inner, Measure(attribute.g().node(),
                                                   {0, around.graph_depth + 1, around.call_depth}));
        Include({inner.nodes, inner.graph_depth + 1, inner.call_depth}, size);
      }
      if (const onnx::FunctionProto* function = functions_.Find(node)) {
        RETURN_IF_ERROR(Check(node, around, {.call_depth = 1}));
        ASSIGN_OR_RETURN(const Size inner, MeasureFunction(*function, around));
        Include({inner.nodes, inner.graph_depth, inner.call_depth + 1}, size);
      }
      RETURN_IF_ERROR(Check(node, around, size));
    }
    return size;
  }

 private:
  static void Include(const Size& part, Size& whole) {
    whole = {whole.nodes + part.nodes, std::max(whole.graph_depth, part.graph_depth),
             std::max(whole.call_depth, part.call_depth)};
  }

  static absl::Status Check(const onnx::NodeProto& node, const Size& around, const Size& size) {
    std::string excess;
    if (size.nodes > kMaxModelNodes) {
      excess = Text("has more than ", Count(kMaxModelNodes, "node"), " with its functions inlined");
    } else if (around.graph_depth + size.graph_depth > kMaxGraphDepth) {
      excess = Text("nests subgraphs more than ", kMaxGraphDepth, " deep");
    } else if (around.call_depth + size.call_depth > kMaxCallDepth) {
      excess = Text("nests calls of functions more than ", kMaxCallDepth, " deep");
    } else {
      return absl::OkStatus();
    }
    return OverLimit("at node ", Quote(NodeName(node)), " (", Printable(node.op_type()),
                     "), the model ", excess, ", which is onnxgrad's limit. Simplify or split it.");
  }

  absl::StatusOr<Size> MeasureFunction(const onnx::FunctionProto& function, const Size& around) {
    const auto [entry, added] = sizes_.try_emplace(&function);
    if (added) {
      ASSIGN_OR_RETURN(entry->second,
                       Measure(function.node(), {0, around.graph_depth, around.call_depth + 1}));
    }
    if (entry->second) return *entry->second;
    return Refusal("the function ", Quote(function.name()),
                   " calls itself, which ONNX forbids. Write the recursion as a Loop.");
  }

  const FunctionTable& functions_;
  std::map<const onnx::FunctionProto*, std::optional<Size>> sizes_;  // Empty while in progress.
};

}  // namespace

absl::StatusOr<Opsets> ReadOpsets(const OpsetProtos& imports, Opsets inherited) {
  constexpr int64_t kHighest = 1'000'000;
  for (const onnx::OperatorSetIdProto& entry : imports) {
    const std::string domain = CanonicalDomain(entry.domain());
    if (domain.empty() && (entry.version() < kOldestOpset || entry.version() > NewestOpset())) {
      return Refusal("the model has opset ", entry.version(), ", but onnxgrad reads ", kOldestOpset,
                     " to ", NewestOpset(), ". Export it with one of those.");
    }
    inherited[domain] = static_cast<int>(std::clamp<int64_t>(entry.version(), 1, kHighest));
  }
  return inherited;
}

FunctionTable::FunctionTable(const onnx::ModelProto& model) {
  for (const onnx::FunctionProto& function : model.functions()) {
    functions_[{CanonicalDomain(function.domain()), function.name(), function.overload()}] =
        &function;
  }
}

const onnx::FunctionProto* FunctionTable::Find(const onnx::NodeProto& call) const {
  if (functions_.empty()) return nullptr;
  const auto found =
      functions_.find({CanonicalDomain(call.domain()), call.op_type(), call.overload()});
  return found == functions_.end() ? nullptr : found->second;
}

absl::Status FunctionTable::CheckSize(const NodeProtos& nodes) const {
  return Measurer(*this).Measure(nodes, {}).status();
}

absl::StatusOr<std::vector<const onnx::NodeProto*>> SortNodes(
    const NodeProtos& nodes, const std::optional<std::vector<std::string>>& wanted) {
  Faults faults;
  absl::flat_hash_map<absl::string_view, int> producers;
  for (int i = 0; i < nodes.size(); ++i) {
    for (const std::string& output : nodes[i].output()) {
      if (output.empty() || producers.emplace(output, i).second) continue;
      faults.Add(Refusal("the value ", Quote(output), " is defined twice, by node ",
                         Quote(NodeName(nodes[producers[output]])), " and by node ",
                         Quote(NodeName(nodes[i])), ". Rename one of the two."));
    }
  }
  RETURN_IF_ERROR(faults.status());

  struct Frame {
    int node = -1;
    std::vector<int> sources;
    size_t next = 0;
  };
  const auto frame = [&](int node, const std::vector<std::string>& reads) {
    Frame result{.node = node};
    for (const std::string& name : reads) {
      if (const auto found = producers.find(name); found != producers.end()) {
        result.sources.push_back(found->second);
      }
    }
    return result;
  };
  std::vector<Frame> stack = {frame(-1, wanted.value_or(std::vector<std::string>()))};
  for (int i = 0; !wanted && i < nodes.size(); ++i) stack[0].sources.push_back(i);

  enum class State : uint8_t { kNew, kOpen, kDone };
  std::vector<State> states(nodes.size());
  std::vector<const onnx::NodeProto*> order;
  while (stack.size() > 1 || stack[0].next < stack[0].sources.size()) {
    Frame& top = stack.back();
    if (top.next == top.sources.size()) {
      states[top.node] = State::kDone;
      order.push_back(&nodes[top.node]);
      stack.pop_back();
    } else if (const int source = top.sources[top.next++]; states[source] == State::kNew) {
      states[source] = State::kOpen;
      stack.push_back(frame(source, Reads(nodes[source])));
    } else if (states[source] == State::kOpen) {
      std::vector<std::string> ring;
      for (auto at = std::ranges::find(stack, source, &Frame::node); at != stack.end(); ++at) {
        ring.push_back(NodeName(nodes[at->node]));
      }
      return Refusal("the graph has a cycle through ", QuoteAll(ring), ". Write it as a Loop.");
    }
  }
  return order;
}

std::string NodeName(const onnx::NodeProto& node) {
  return node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name();
}

}  // namespace onnxgrad
