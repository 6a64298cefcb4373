#include "parameters/recorded_calls.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/dtype.h"
#include "ir/rewrite.h"
#include "onnx_io/proto_walk.h"
#include "parameters/fx_call.h"
#include "passes/stop_gradient.h"

namespace onnxgrad {
namespace {

bool IsDetach(const std::string& result) {
  return IsOneOf(FunctionOf(result), {"detach", "detach_"});
}

bool IsDetachedArgument(const std::string& argument) {
  return argument.starts_with('%') && IsDetach(argument);
}

// What no gradient may pass, by the names of the nodes.
struct RecordedStops {
  std::map<std::string, std::set<int>> inputs;
  std::map<std::string, int64_t> padding_rows;
  std::set<std::string> unplaced;  // Nodes at which the file does not tell what is detached.
};

// The optimizer removes the Identity of a detach(), so only the reader's call shows it.
class StopFinder {
 public:
  StopFinder(const onnx::GraphProto& graph, const ModuleTensors& tensors, RecordedStops& stops)
      : tensors_(tensors), stops_(stops) {
    for (const onnx::TensorProto& tensor : graph.initializer()) stored_.insert(tensor.name());
    for (const onnx::NodeProto& node : graph.node()) {
      for (const onnx::AttributeProto& attribute : node.attribute()) {
        if (attribute.has_g()) StopFinder(attribute.g(), tensors, stops).Run();
      }
      std::optional<FxCall> call = ReadFxCall(node);
      if (!call) continue;
      for (const std::string& output : node.output()) call_of_[output] = call->name;
      Group& group = groups_[call->name];
      group.call = *std::move(call);
      group.nodes.push_back(&node);
    }
  }

  void Run() {
    for (const auto& [name, group] : groups_) {
      const onnx::NodeProto& last = *group.nodes.back();
      int64_t row = -1;
      if (group.call.function == "embedding" && absl::SimpleAtoi(group.call.Argument(2), &row) &&
          row >= 0)
        stops_.padding_rows[NodeName(last)] = row;
      const auto is_lost = [this](const std::string& argument) {
        return IsDetachedArgument(argument) && !groups_.contains(argument.substr(1));
      };
      if (IsDetach(name)) {
        stops_.inputs[NodeName(last)].insert(0);
      } else if (std::ranges::any_of(group.call.arguments, is_lost)) {
        Place(group);
      }
    }
    for (const auto& [name, group] : groups_) FindMergedCalls(group);
  }

 private:
  // The nodes that stem from one call.
  struct Group {
    FxCall call;
    std::vector<const onnx::NodeProto*> nodes;
  };

  // Whether the value is what the argument names, as opposed to something removed on the way.
  bool IsArgument(const std::string& value, const std::string& argument) const {
    if (const auto tensor = tensors_.find(argument); tensor != tensors_.end())
      return tensor->second.name == value;
    return Text("%", value) == argument ||
           (call_of_.contains(value) && Text("%", call_of_.at(value)) == argument);
  }

  void Place(const Group& group) {
    const FxCall& call = group.call;
    // The call's inputs that are not placed by their position, in the order of their first reading.
    std::vector<std::string> open_values;
    std::multimap<std::string, std::pair<std::string, int>> reads;
    std::vector<std::string> open_arguments;
    std::ranges::copy_if(call.arguments, std::back_inserter(open_arguments),
                         [](const std::string& text) { return text.starts_with('%'); });
    const bool all_are_detached = std::ranges::all_of(open_arguments, IsDetachedArgument);
    for (const onnx::NodeProto* node : group.nodes) {
      for (int slot = 0; slot < node->input_size(); ++slot) {
        const std::string& value = node->input(slot);
        if (value.empty() || (call_of_.contains(value) && call_of_.at(value) == call.name))
          continue;
        const std::optional<std::string> argument = call.ArgumentAt(*node, slot);
        if (all_are_detached || (argument && IsDetachedArgument(*argument)))
          stops_.inputs[NodeName(*node)].insert(slot);
        if (argument) {
          std::erase(open_arguments, *argument);
          continue;
        }
        const bool is_constant = stored_.contains(value) && FunctionOf(value) == "val";
        if (!is_constant && !reads.contains(value)) open_values.push_back(value);
        reads.emplace(value, std::pair(NodeName(*node), slot));
      }
    }
    if (all_are_detached || std::ranges::none_of(open_arguments, IsDetachedArgument)) return;
    std::erase_if(open_arguments, [&](const std::string& argument) {
      return std::erase_if(open_values, [&](const std::string& value) {
               return IsArgument(value, argument);
             }) > 0;
    });
    if (open_values.size() != open_arguments.size()) {
      stops_.unplaced.insert(NodeName(*group.nodes.back()));
      return;
    }
    for (size_t i = 0; i < open_values.size(); ++i) {
      if (!IsDetachedArgument(open_arguments[i])) continue;
      for (auto [read, end] = reads.equal_range(open_values[i]); read != end; ++read)
        stops_.inputs[read->second.first].insert(read->second.second);
    }
  }

  // Without their detach(), two calls may be equal, as in mse(a.detach(), b) + mse(a, b.detach()).
  // The optimizer keeps one, and so a reader of the other names a result that no node computes.
  void FindMergedCalls(const Group& reader) {
    for (const std::string& argument : reader.call.arguments) {
      if (!argument.starts_with('%') || groups_.contains(argument.substr(1))) continue;
      for (const Group* kept : SourcesOf(reader)) {
        if (kept->call.function == FunctionOf(argument)) NoteDetachBefore(*kept);
      }
    }
  }

  void NoteDetachBefore(const Group& merged) {
    constexpr size_t kMostCalls = 8;  // The equal calls are a short chain, such as those of a loss.
    std::vector<const Group*> chain = {&merged};
    for (size_t i = 0; i < std::min(chain.size(), kMostCalls); ++i) {
      const Group& group = *chain[i];
      if (group.nodes.back()->op_type() == "Shape") continue;
      if (std::ranges::any_of(group.call.arguments, IsDetachedArgument))
        stops_.unplaced.insert(NodeName(*group.nodes.back()));
      std::ranges::copy(SourcesOf(group), std::back_inserter(chain));
    }
  }

  // The calls whose results this one reads.
  std::vector<const Group*> SourcesOf(const Group& group) const {
    std::vector<const Group*> sources;
    for (const onnx::NodeProto* node : group.nodes) {
      for (const std::string& input : node->input()) {
        const auto call = call_of_.find(input);
        if (call != call_of_.end() && call->second != group.call.name)
          sources.push_back(&groups_.at(call->second));
      }
    }
    return sources;
  }

  const ModuleTensors& tensors_;
  RecordedStops& stops_;
  std::set<std::string> stored_;
  std::map<std::string, Group> groups_;         // By the call's name.
  std::map<std::string, std::string> call_of_;  // The call's name, by the names of values.
};

const Node& WithStoppedInputs(Arena& arena, const Node& node, const std::set<int>& slots) {
  Values inputs = node.inputs;
  for (const int slot : slots) {
    if (slot >= std::ssize(inputs) || !inputs[slot] || !IsFloat(inputs[slot].dtype())) continue;
    const std::optional<Contents> contents = inputs[slot].def()->contents;
    inputs[slot] = Stopped(inputs[slot]);
    inputs[slot].def()->contents = contents;
  }
  return CopyWithInputs(arena, node, inputs);
}

// Other readers of the table, such as a tied head, still give the row a gradient, as in PyTorch.
Value WithoutPaddingGradient(Arena& arena, const Node& lookup, int64_t padding_row) {
  // A nameless copy, since the output's name passes to the result.
  const Value rows = arena.NewNode(lookup, {lookup.outputs[0].type()})->outputs[0];
  const Arena::Origin origin(lookup);
  return Where(Unsqueeze(Equal(lookup.inputs[1], padding_row), {-1}), Stopped(rows), rows);
}

onnx::AttributeProto& AttributeNamed(onnx::NodeProto& node, const std::string& name,
                                     onnx::AttributeProto::AttributeType type) {
  auto& attributes = *node.mutable_attribute();
  const auto found = std::ranges::find(attributes, name, &onnx::AttributeProto::name);
  onnx::AttributeProto& attribute = found == attributes.end() ? *attributes.Add() : *found;
  attribute.set_name(name);
  attribute.set_type(type);
  return attribute;
}

}  // namespace

void RestoreTrainingMode(onnx::ModelProto& proto) {
  ForEachGraph(*proto.mutable_graph(), [](onnx::GraphProto& graph, const onnx::GraphProto*) {
    for (onnx::NodeProto& node : *graph.mutable_node()) {
      if (node.op_type() != "BatchNormalization" || node.output_size() != 1) continue;
      const std::optional<FxCall> call = ReadFxCall(node);
      if (!call || !call->UpdatesStatistics()) continue;
      AttributeNamed(node, "training_mode", onnx::AttributeProto::INT).set_i(1);
      // The calls end in the momentum and epsilon. PyTorch's momentum weighs the batch, ONNX's the
      // past.
      if (double momentum = 0;
          absl::SimpleAtod(call->Argument(call->arguments.size() - 2), &momentum)) {
        AttributeNamed(node, "momentum", onnx::AttributeProto::FLOAT)
            .set_f(static_cast<float>(1 - momentum));
      }
      for (const char* statistic : {"/running_mean", "/running_var"})
        node.add_output(node.output(0) + statistic);
    }
  });
}

absl::Status StopRecordedGradients(Arena& arena, const onnx::ModelProto& proto,
                                   bool user_stops_gradients, ImportedModel& model) {
  RecordedStops stops;
  StopFinder(proto.graph(), ReadModuleTensors(proto.graph()), stops).Run();
  if (!stops.unplaced.empty() && !user_stops_gradients) {
    return Refusal("the module calls detach() on an input of ",
                   QuoteAll({stops.unplaced.begin(), stops.unplaced.end()}, 3),
                   ", but the export no longer shows on which, or for which reader. Export with "
                   "optimize=False, or name the tensor with `--stop-gradient`.");
  }
  if (stops.inputs.empty() && stops.padding_rows.empty()) return absl::OkStatus();
  const auto hook = [&](const Node& node, const Node&) -> std::optional<Values> {
    if (node.generated) return std::nullopt;
    const auto slots = stops.inputs.find(node.name);
    const Node& stopped =
        slots == stops.inputs.end() ? node : WithStoppedInputs(arena, node, slots->second);
    const auto row = stops.padding_rows.find(node.name);
    if (row == stops.padding_rows.end() || !node.Is("Gather") || !IsFloat(node.outputs[0].dtype()))
      return stopped.outputs;
    return Values{WithoutPaddingGradient(arena, stopped, row->second)};
  };
  model.SetRoots(Rewriter(arena, hook).Run(model.roots()));
  return arena.faults().status();
}

}  // namespace onnxgrad
