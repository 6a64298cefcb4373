// The reverse of ort.cc: what that target updates in place comes out as outputs.

#include "onnxgrad/convert.h"

#include <algorithm>
#include <set>

#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/expansions/expansions.h"
#include "ir/rewrite.h"
#include "ir/schema.h"
#include "onnx_io/import.h"
#include "onnx_io/lower.h"
#include "onnx_io/save_in_place.h"
#include "passes/running_statistics.h"
#include "passes/simplify.h"
#include "targets/layout.h"
#include "targets/runtimes/faults.h"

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
    model.outputs.push_back({name + "_grad", gradient, like.type(),
                             buffer.role == Role::kInputGradient ? buffer.role : Role::kGradient,
                             name});
  }
  return absl::OkStatus();
}

// Adds `<s>_next` for each input that a BatchNormalization overwrites.
void AddUpdatedStatistics(Arena& arena, const std::vector<const Node*>& nodes, Model& model) {
  ValueSet overwritten;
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
    const std::string& name = statistics[i].def()->name;
    model.outputs.push_back({name + "_next", updated[roots.size() + i], statistics[i].type(),
                             Role::kNextStatistic, name});
  }
}

// Gives the ports the roles that the file records. Without a record, an input's stays unknown.
absl::Status TakeOverRoles(const Metadata& metadata, ImportedModel& source) {
  for (Port& input : source.inputs) input.role = Role::kUnknown;
  if (!source.outputs.empty()) source.outputs[0].role = Role::kLoss;
  if (!metadata.contains(kRolesKey)) return absl::OkStatus();
  Signature signature{InfoOf(source.inputs)};
  RETURN_IF_ERROR(ReadRoles(metadata.at(kRolesKey), signature));
  for (size_t i = 0; i < source.inputs.size(); ++i) {
    source.inputs[i].role = signature.inputs[i].role;
    source.inputs[i].of = signature.inputs[i].of;
  }
  return absl::OkStatus();
}

// Target `ort` has none of the ports that are added here, so the user may have taken their names.
void MakeNamesUnique(Model& model) {
  std::set<std::string> taken;
  for (Ports* ports : {&model.inputs, &model.outputs}) {
    for (Port& port : *ports) {
      const bool is_users = port.role == Role::kLoss || port.role == Role::kOutput;
      while (!taken.insert(port.name).second && !is_users) port.name += "_";
    }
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

// The options that give the same optimizer as the node.
absl::StatusOr<Options> OptionsOf(const Node& node) {
  const NodeView n = View(node);
  const bool is_sgd = node.op_type == kSgd;
  Options options{.target = Target::kStandard, .optimizer = OptimizerType::kSgd};
  if (!is_sgd) {
    options.optimizer = OptimizerType::kAdamW;
    options.adamw_mode = n.Int("adam_mode") == 0 ? AdamWMode::kTorch : AdamWMode::kOnnxblock;
    options.betas = {n.Float("alpha", 0.9), n.Float("beta", 0.999)};
    options.eps = n.Float("epsilon", 1e-8);
    options.weight_decay = n.Float("weight_decay", 0.01);
    options.bias_correction = n.Int("correct_bias", 1) != 0;
  }
  Values operands = node.inputs;
  std::vector<std::string> expected;
  for (const PortInfo& input : OrtOptimizerInputs(is_sgd ? 0 : 2)) {
    if (input.role != Role::kLearningRate && !(is_sgd && input.role == Role::kStep))
      expected.push_back(input.name);
  }
  while (!operands.empty() && !operands.back()) operands.pop_back();
  std::vector<std::string> found;
  for (size_t i = 1; i < operands.size(); ++i) {
    if (const Node* clip = Producer(operands[i]); IsVendors(clip, "InplaceClipGradNorm")) {
      options.clip_grad_norm = View(*clip).Float("max_norm", 1);
      operands[i] = View(*clip).x();
    }
    found.push_back(operands[i] ? operands[i].def()->name : "");
  }
  if (found == expected && n.x(0)) return options;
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
  ASSIGN_OR_RETURN(const Options options, OptionsOf(node));
  ASSIGN_OR_RETURN(const std::optional<Optimizer> optimizer, MakeOptimizer(options));
  Values parameters;
  for (const auto& [name, type] : trainable) parameters.push_back(arena.NewInput(type, name));
  Model model = StandardOptimizerModel(arena, parameters, *optimizer);

  // Nodes before the optimizer's may compute its rate, from the given one and the step.
  Port& rate = *std::ranges::find(model.inputs, Role::kLearningRate, &Port::role);
  const Value used_rate = std::exchange(rate.value, arena.NewInput(rate.type));
  Rewriter schedule(arena);
  for (const Port& port : source.inputs) {
    const auto scalar = std::ranges::find(model.inputs, port.name, &Port::name);
    if (scalar == model.inputs.end() || !scalar->of.empty()) continue;
    schedule.Substitute(port.value, ReshapeLike(scalar->value, port.value));
  }
  Rewriter update(arena);
  update.Substitute(used_rate, ReshapeLike(schedule.Run({node.inputs[0]})[0], rate.value));
  model.SetRoots(update.Run(model.roots()));
  return model;
}

absl::StatusOr<ConvertedModel> Convert(const ModelFile::Ptr& file, const Trainable& trainable) {
  Arena arena;
  ASSIGN_OR_RETURN(ImportedModel source, ImportModel(arena, file, {}));
  RETURN_IF_ERROR(TakeOverRoles(file->metadata(), source));
  const std::vector<const Node*> nodes = EveryNode(source);
  const auto optimizer = std::ranges::find_if(
      nodes, [](const Node* node) { return IsVendors(node, kAdamW) || IsVendors(node, kSgd); });
  ASSIGN_OR_RETURN(Model model, optimizer == nodes.end()
                                    ? ConvertNetwork(arena, source, nodes)
                                    : ConvertOptimizer(arena, source, **optimizer, trainable));
  RETURN_IF_ERROR(arena.faults().status());
  const int opset = std::max(source.opset, kOldestOutputOpset);
  const Values lowered = Lower(arena, model.roots(), LoweringFor(kStockOnnxRuntime, opset));
  RETURN_IF_ERROR(arena.faults().status());
  model.SetRoots(Simplify(arena, lowered, source.constants));
  model.SetRoots(AvoidLastFaults(arena, kStockOnnxRuntime, opset, model));
  MakeNamesUnique(model);
  return SaveInPlace(model, WithRoles({opset, file->metadata()}, model), file->paths().front());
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

absl::StatusOr<Metadata> ReadMetadata(const std::filesystem::path& path) {
  Metadata metadata;
  RETURN_IF_ERROR(Guarded([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const ModelFile::Ptr file, ModelFile::Open(path));
    metadata = file->metadata();
    return absl::OkStatus();
  }));
  return metadata;
}

}  // namespace onnxgrad
