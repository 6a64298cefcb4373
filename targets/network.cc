#include "targets/network.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "autograd/differentiate.h"
#include "base/dim.h"
#include "checkpoint/artifact_set.h"
#include "passes/repeatable_randomness.h"
#include "passes/running_statistics.h"
#include "targets/layout.h"
#include "targets/onnxblock.h"

namespace onnxgrad {
namespace {

constexpr char kAccumulator[] = "InPlaceAccumulatorV2";

// The training runtime also runs the nodes that no output depends on.
std::vector<const Node*> EveryNode(const ImportedModel& source) {
  Values roots = ValuesOf(source.outputs);
  for (const std::string& name : source.names()) {
    if (const Value value = source.values.at(name)) roots.push_back(value);
  }
  return TopologicalOrder(roots, nullptr);
}

// Gives the ports the roles that the file records.
absl::Status TakeOverRoles(const Metadata& metadata, Model& model) {
  Signature signature{InfoOf(model.inputs), InfoOf(model.outputs)};
  for (auto* ports : {&signature.inputs, &signature.outputs}) {
    for (PortInfo& port : *ports) port.role = Role::kUnknown;
  }
  if (!model.outputs.empty()) signature.outputs[0].role = Role::kLoss;
  if (metadata.contains(kRolesKey)) RETURN_IF_ERROR(ReadRoles(metadata.at(kRolesKey), signature));
  SetRoles(signature.inputs, model.inputs);
  SetRoles(signature.outputs, model.outputs);
  return absl::OkStatus();
}

// The gradient that is added to each buffer.
absl::StatusOr<Values> AccumulatedGradients(const ImportedModel& source, const Ports& buffers) {
  Values gradients(buffers.size());
  for (const Node* node : EveryNode(source)) {
    if (!node->IsMicrosoft(kAccumulator)) continue;
    const NodeView n = View(*node);
    const size_t i = std::ranges::find(buffers, n.x(0).def(),
                                       [](const Port& port) { return port.value.def(); }) -
                     buffers.begin();
    if (i == buffers.size() || gradients[i] || !n.x(1)) {
      return Refusal(Describe(*node), " does not add a gradient to a buffer of its own, which is ",
                     "all that can be converted. Run these artifacts on onnxruntime-training.");
    }
    gradients[i] = n.x(1);
  }
  return gradients;
}

absl::StatusOr<Values> FreshGradients(Arena& arena, const Values& sources, Model& model) {
  if (model.outputs.empty()) return BadFile("it has no loss. Generate the artifacts again.");
  const Rules rules{GradientRegistry()};
  ASSIGN_OR_RETURN(const Values roots, ExpandGradientPath(arena, rules, model.roots(), sources));
  model.SetRoots(MakeRandomnessRepeatable(arena, roots));
  const Value loss = model.outputs[0].value;
  RETURN_IF_ERROR(CheckRulesExist(rules, loss, sources));
  return Differentiate(arena, rules, loss, sources);
}

// Puts an output `<p>_grad` in the place of each gradient buffer.
absl::Status AddGradients(Arena& arena, bool is_onnxblock, Network& network) {
  Model& model = network.model;
  Ports buffers;
  Values sources;
  for (const Port& port : model.inputs) {
    if (!port.name.ends_with(kOrtBufferSuffix)) continue;
    Port& buffer = buffers.emplace_back(port);
    buffer.of = port.name.substr(0, port.name.rfind(kOrtBufferSuffix));
    sources.push_back(network.source.values[buffer.of]);
    if (!sources.back())
      return Refusal("the input ", Quote(port.name),
                     " lacks its parameter. Generate the artifacts again.");
  }
  std::erase_if(model.inputs, [](const Port& port) {
    return port.name == kOrtResetFlag || port.name.ends_with(kOrtBufferSuffix);
  });
  std::erase_if(model.outputs, [](const Port& port) {
    return Producer(port.value) != nullptr && Producer(port.value)->IsMicrosoft(kAccumulator);
  });
  ASSIGN_OR_RETURN(const Values gradients, is_onnxblock
                                               ? FreshGradients(arena, sources, model)
                                               : AccumulatedGradients(network.source, buffers));
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Port& buffer = buffers[i];
    if (!gradients[i])
      return Refusal("the input ", Quote(buffer.name),
                     " lacks its gradient. Generate the artifacts again.");
    const bool fits = SameShape(gradients[i].type().shape, sources[i].type().shape);
    model.outputs.push_back(
        {buffer.of + "_grad", fits ? gradients[i] : ReshapeLike(gradients[i], sources[i]),
         sources[i].type(), buffer.role == Role::kInputGradient ? buffer.role : Role::kGradient,
         buffer.of});
  }
  return absl::OkStatus();
}

// Keeps each BatchNormalization that trains, since it has an effect even if nothing reads it.
void FindOverwritten(const std::vector<const Node*>& nodes, Network& network) {
  ValueSet overwritten;
  for (const Node* node : nodes) {
    if (!node->Is("BatchNormalization") || View(*node).Int("training_mode") == 0) continue;
    overwritten.insert({View(*node).x(3).def(), View(*node).x(4).def()});
    network.model.kept.push_back(MakePort("", node->outputs[0], Role::kOutput));
  }
  for (const Port& input : network.model.inputs) {
    if (overwritten.contains(input.value.def())) network.overwritten.push_back(input.value);
  }
}

absl::StatusOr<std::vector<std::string>> ForwardOutputs(const ModelFile& file) {
  if (const Metadata metadata = file.metadata(); metadata.contains(kForwardOutputsKey)) {
    try {
      return nlohmann::json::parse(metadata.at(kForwardOutputsKey)).get<std::vector<std::string>>();
    } catch (const nlohmann::json::exception&) {
      return BadFile("its metadata '", kForwardOutputsKey, "' is damaged. Copy the file again.");
    }
  }
  if (file.proto().producer_name() != "onnxgrad") return OutputsBeforeLoss(file.proto().graph());
  ArtifactSet set;
  if (!file.paths().empty()) {
    ASSIGN_OR_RETURN(set, FindArtifacts(file.paths().front(), ""));
  }
  if (!set.manifest) {
    return Refusal(
        "a model of version 0.1 does not say which outputs the forward model has. Give "
        "it as a file beside its manifest, or generate the artifacts again.");
  }
  std::vector<std::string> names;
  for (const PortInfo& output : set.manifest->forward_outputs) names.push_back(output.name);
  return names;
}

}  // namespace

absl::StatusOr<Network> ReadNetwork(Arena& arena, const ModelFile::Ptr& file,
                                    const ImportOptions& options) {
  const bool is_onnxblock = IsOnnxblockTrainingModel(file->proto());
  if (is_onnxblock) RETURN_IF_ERROR(CutOffBackwardPass(file->mutable_proto()));
  MendOnnxblockModel(file->mutable_proto());
  Network network;
  ASSIGN_OR_RETURN(network.source, ImportModel(arena, file, options));
  Model& model = network.model = {"converted", network.source.inputs, network.source.outputs};
  RETURN_IF_ERROR(TakeOverRoles(file->metadata(), model));
  if (std::ranges::count(model.inputs, kOrtResetFlag, &Port::name) == 0) return network;
  RETURN_IF_ERROR(AddGradients(arena, is_onnxblock, network));
  for (Port& port : model.outputs)
    port.role = port.role == Role::kUnknown ? Role::kOutput : port.role;
  FindOverwritten(
      is_onnxblock ? TopologicalOrder(model.roots(), nullptr) : EveryNode(network.source), network);
  return network;
}

void AddUpdatedStatistics(Arena& arena, Network& network) {
  Model& model = network.model;
  const Values statistics = std::exchange(network.overwritten, {});
  const Values roots = model.roots();
  const Values updated = AppendUpdatedStatistics(arena, roots, statistics, /*unbiased=*/false);
  model.SetRoots({updated.begin(), updated.begin() + std::ssize(roots)});
  model.kept.clear();
  for (size_t i = 0; i < statistics.size(); ++i) {
    const std::string& name = statistics[i].def()->name;
    model.outputs.push_back({name + "_next", updated[roots.size() + i], statistics[i].type(),
                             Role::kNextStatistic, name});
  }
}

absl::StatusOr<std::vector<std::string>> KeepForwardOutputs(const ModelFile& file,
                                                            Network& network) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, ForwardOutputs(file));
  for (const std::string& name : names) {
    const Value value = network.source.values[name];
    if (!value) return Refusal("it lacks the output ", Quote(name), ". Give the eval model.");
    if (std::ranges::count(network.model.outputs, name, &Port::name) == 0)
      network.model.kept.push_back(MakePort(name, value, Role::kOutput));
  }
  return names;
}

}  // namespace onnxgrad
