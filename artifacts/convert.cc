// The reverse of ort_target.cc: what that target updates in place comes out as outputs.

#include "onnxgrad/convert.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "artifacts/running_statistics.h"
#include "artifacts/save_in_place.h"
#include "artifacts/targets.h"
#include "blocks/expansions/expansions.h"
#include "ir/dim.h"
#include "ir/dtype.h"
#include "ir/rewrite.h"
#include "ir/schema.h"
#include "passes/import.h"
#include "passes/lower.h"
#include "passes/simplify.h"

namespace onnxgrad {
namespace {

using Trainable = std::vector<std::pair<std::string, Type>>;

constexpr char kAccumulator[] = "InPlaceAccumulatorV2";
constexpr char kAdamW[] = "AdamWOptimizer";
constexpr char kSgd[] = "SGDOptimizerV2";

bool IsVendors(const Node* node, const char* op_type) {
  return node != nullptr && node->domain == kMicrosoftDomain && node->op_type == op_type;
}

bool NeedsConversion(const onnx::GraphProto& graph) {
  return std::ranges::any_of(graph.node(), [](const onnx::NodeProto& node) {
    const std::string& op = node.op_type();
    return node.domain() == kMicrosoftDomain && (op == kAccumulator || op == kAdamW || op == kSgd ||
                                                 AllExpansions().contains({node.domain(), op}));
  });
}

// The training runtime also runs the nodes that no output depends on.
std::vector<const Node*> EveryNode(const ImportedModel& source) {
  Values roots = ValuesOf(source.outputs);
  for (const std::string& name : source.names()) {
    if (const Value value = source.values.at(name)) roots.push_back(value);
  }
  return TopologicalOrder(roots, nullptr);
}

// Adds `<p>_grad` for each gradient buffer.
absl::Status AddGradients(const ImportedModel& source, const std::vector<const Node*>& nodes,
                          Model& model) {
  absl::flat_hash_map<const ValueDef*, Value> accumulated;
  for (const Node* node : nodes) {
    if (!IsVendors(node, kAccumulator)) continue;
    const NodeView n = View(*node);
    if (!n.x(0) || !n.x(1) || !n.x(0).def()->name.ends_with(kOrtBufferSuffix) ||
        !accumulated.emplace(n.x(0).def(), n.x(1)).second) {
      return Refusal(Describe(*node), " does not add a gradient to a buffer of its own, which is ",
                     "all that can be converted. Run these artifacts on onnxruntime-training.");
    }
  }
  for (const Port& buffer : source.inputs) {
    if (!buffer.name.ends_with(kOrtBufferSuffix)) continue;
    const std::string name = buffer.name.substr(0, buffer.name.rfind(kOrtBufferSuffix));
    const auto parameter = source.values.find(name);
    if (parameter == source.values.end() || !accumulated.contains(buffer.value.def())) {
      return Refusal("the input ", Quote(buffer.name), " lacks its parameter or its gradient. ",
                     "Generate the artifacts again.");
    }
    const Value like = parameter->second;
    Value gradient = accumulated.at(buffer.value.def());
    if (!SameShape(gradient.type().shape, like.type().shape))
      gradient = ReshapeLike(gradient, like);
    model.outputs.push_back({name + "_grad", gradient, like.type()});
  }
  return absl::OkStatus();
}

// Adds `<s>_next` for each input that a BatchNormalization overwrites.
void AddUpdatedStatistics(Arena& arena, const std::vector<const Node*>& nodes, Model& model) {
  absl::flat_hash_set<const ValueDef*> overwritten;
  Values roots = model.roots();
  const size_t output_count = roots.size();
  for (const Node* node : nodes) {
    if (!node->Is("BatchNormalization") || View(*node).Int("training_mode") == 0) continue;
    overwritten.insert({View(*node).x(3).def(), View(*node).x(4).def()});
    roots.push_back(node->outputs[0]);
  }
  Values statistics = ValuesOf(model.inputs);
  std::erase_if(statistics, [&](Value input) { return !overwritten.contains(input.def()); });
  const Values updated = AppendUpdatedStatistics(arena, roots, statistics);
  model.SetRoots({updated.begin(), updated.begin() + output_count});
  for (size_t i = 0; i < statistics.size(); ++i) {
    model.outputs.push_back(
        {statistics[i].def()->name + "_next", updated[roots.size() + i], statistics[i].type()});
  }
}

// A training or eval model.
absl::StatusOr<Model> ConvertNetwork(Arena& arena, const ImportedModel& source,
                                     const std::vector<const Node*>& nodes) {
  Model model{"converted", source.inputs, source.outputs};
  if (std::ranges::count(source.inputs, kOrtResetFlag, &Port::name) == 0) return model;
  std::erase_if(model.inputs, [](const Port& port) {
    return port.name == kOrtResetFlag || port.name.ends_with(kOrtBufferSuffix);
  });
  std::erase_if(model.outputs,
                [](const Port& port) { return IsVendors(Producer(port.value), kAccumulator); });
  RETURN_IF_ERROR(AddGradients(source, nodes, model));
  AddUpdatedStatistics(arena, nodes, model);
  return model;
}

absl::StatusOr<OptimizerSettings> SettingsOf(const Node& node) {
  const NodeView n = View(node);
  const bool is_sgd = node.op_type == kSgd;
  OptimizerSettings settings{.type = OptimizerType::kSgd};
  if (!is_sgd) {
    settings = {.type = OptimizerType::kAdamW,
                .mode = n.Int("adam_mode") == 0 ? AdamWMode::kTorch : AdamWMode::kOnnxblock,
                .beta1 = n.Float("alpha", 0.9),
                .beta2 = n.Float("beta", 0.999),
                .eps = n.Float("epsilon", 1e-8),
                .weight_decay = n.Float("weight_decay", 0.01),
                .bias_correction = n.Int("correct_bias", 1) != 0};
  }
  Values operands = node.inputs;
  const std::vector<std::string> expected =
      is_sgd ? std::vector<std::string>{"params", "gradients"}
             : std::vector<std::string>{"step", "params", "gradients", "first_order_moments",
                                        "second_order_moments"};
  while (!operands.empty() && !operands.back()) operands.pop_back();
  std::vector<std::string> found;
  for (size_t i = 1; i < operands.size(); ++i) {
    if (const Node* clip = Producer(operands[i]); IsVendors(clip, "InplaceClipGradNorm")) {
      settings.clip_grad_norm = View(*clip).Float("max_norm", 1);
      operands[i] = View(*clip).x();
    }
    found.push_back(operands[i] ? operands[i].def()->name : "");
  }
  if (found == expected && n.x(0)) return settings;
  return Refusal("after the learning rate, ", Describe(node), " reads ", QuoteAll(found), ", not ",
                 QuoteAll(expected), ". Only clipping and changes to the learning rate can be ",
                 "converted. Run these artifacts on onnxruntime-training.");
}

absl::StatusOr<Model> ConvertOptimizer(Arena& arena, const ImportedModel& source, const Node& node,
                                       const Trainable& trainable) {
  if (trainable.empty()) {
    return BadOption("it is an optimizer model, which needs the trainable parameters. Give the ",
                     "training model first.");
  }
  ASSIGN_OR_RETURN(const OptimizerSettings settings, SettingsOf(node));
  Values parameters;
  for (const auto& [name, type] : trainable) parameters.push_back(arena.NewInput(type, name));
  Model model = StandardOptimizerModel(arena, parameters, settings);

  // Nodes before the optimizer's may compute its rate, from the given one and the step.
  Port& rate = *std::ranges::find(model.inputs, "learning_rate", &Port::name);
  const Value used_rate = std::exchange(rate.value, arena.NewInput(rate.type));
  Rewriter schedule(arena);
  for (const Port& port : source.inputs) {
    const auto scalar = std::ranges::find(model.inputs, port.name, &Port::name);
    if (scalar == model.inputs.end()) continue;
    schedule.Substitute(port.value, ReshapeLike(scalar->value, port.value));
  }
  Rewriter update(arena);
  update.Substitute(used_rate, ReshapeLike(schedule.Run({node.inputs[0]})[0], rate.value));
  model.SetRoots(update.Run(model.roots()));
  return model;
}

absl::StatusOr<ConvertedModel> Convert(const ModelFile::Ptr& file, const Trainable& trainable) {
  Arena arena;
  ASSIGN_OR_RETURN(const ImportedModel source, ImportModel(arena, file, {}));
  const std::vector<const Node*> nodes = EveryNode(source);
  const auto optimizer = std::ranges::find_if(
      nodes, [](const Node* node) { return IsVendors(node, kAdamW) || IsVendors(node, kSgd); });
  ASSIGN_OR_RETURN(Model model, optimizer == nodes.end()
                                    ? ConvertNetwork(arena, source, nodes)
                                    : ConvertOptimizer(arena, source, **optimizer, trainable));
  RETURN_IF_ERROR(arena.faults().status());
  const int opset = std::max(source.opset, kOldestOutputOpset);
  const Values lowered = Lower(arena, model.roots(), {.opset = opset});
  RETURN_IF_ERROR(arena.faults().status());
  model.SetRoots(Simplify(arena, lowered, source.constants));
  return SaveInPlace(model, {.opset = opset}, file->paths().front());
}

}  // namespace

absl::StatusOr<std::optional<ConvertedModel>> ConvertToStandard(const std::filesystem::path& path,
                                                                const Trainable& trainable) {
  std::optional<ConvertedModel> converted;
  RETURN_IF_ERROR(Guarded([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const ModelFile::Ptr file, ModelFile::Open(path));
    if (!NeedsConversion(file->proto().graph())) return absl::OkStatus();
    absl::StatusOr<ConvertedModel> result = Convert(file, trainable);
    if (!result.ok()) {
      return {result.status().code(), Text(file->label(), ": ", result.status().message())};
    }
    converted = *std::move(result);
    return absl::OkStatus();
  }));
  return converted;
}

}  // namespace onnxgrad
