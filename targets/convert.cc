// The reverse of ort.cc: what that target updates in place comes out as outputs.

#include "onnxgrad/convert.h"

#include <algorithm>
#include <set>

#include "blocks/expansions/expansions.h"
#include "checkpoint/model_metadata.h"
#include "ir/rewrite.h"
#include "ir/schema.h"
#include "onnx_io/lower.h"
#include "onnx_io/save_in_place.h"
#include "passes/repeatable_randomness.h"
#include "passes/simplify.h"
#include "targets/layout.h"
#include "targets/network.h"
#include "targets/onnxblock.h"
#include "targets/ort_optimizer.h"
#include "targets/runtimes/faults.h"

namespace onnxgrad {
namespace {

bool NeedsConversion(onnx::ModelProto& model) {
  const auto is_for_training = [](const onnx::NodeProto& node) {
    return node.domain() == kMicrosoftDomain &&
           (node.op_type() == "InPlaceAccumulatorV2" ||
            AllExpansions().contains({node.domain(), node.op_type()}));
  };
  return IsOrtOptimizerModel(model.graph()) ||
         std::ranges::any_of(model.graph().node(), is_for_training) || MendOnnxblockModel(model);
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

absl::StatusOr<Network> ConvertNetwork(Arena& arena, const ModelFile::Ptr& file, bool predicts) {
  ASSIGN_OR_RETURN(Network network, ReadNetwork(arena, file));
  AddUpdatedStatistics(arena, network);
  if (!predicts) return network;
  ASSIGN_OR_RETURN(const std::vector<std::string> outputs, KeepForwardOutputs(*file, network));
  network.model = PredictionModel(network.model, outputs);
  return network;
}

absl::StatusOr<Network> ConvertOptimizer(Arena& arena, const ModelFile::Ptr& file,
                                         const Conversion& conversion) {
  if (conversion.trainable.empty()) {
    return BadOption("it is an optimizer model, which needs the trainable parameters. Give the ",
                     "training model first.");
  }
  ASSIGN_OR_RETURN(const OrtOptimizer source, ReadOrtOptimizer(arena, file));
  ASSIGN_OR_RETURN(const std::optional<Optimizer> optimizer, MakeOptimizer(source.options));
  Values parameters;
  for (const auto& [name, type] : conversion.trainable)
    parameters.push_back(arena.NewInput(type, name));
  Model model = StandardOptimizerModel(arena, parameters, parameters, *optimizer);

  Port& rate = *std::ranges::find(model.inputs, Role::kLearningRate, &Port::role);
  const Value used_rate = std::exchange(rate.value, arena.NewInput(rate.type));
  Rewriter schedule(arena);
  for (const Port& port : source.inputs) {
    const auto scalar = std::ranges::find(model.inputs, port.name, &Port::name);
    if (scalar == model.inputs.end() || !scalar->of.empty()) continue;
    schedule.Substitute(port.value, ReshapeLike(scalar->value, port.value));
  }
  Rewriter update(arena);
  update.Substitute(used_rate, ReshapeLike(schedule.Run({source.rate})[0], rate.value));
  model.SetRoots(update.Run(model.roots()));
  return Network{{}, model};
}

absl::StatusOr<ConvertedModel> Convert(const ModelFile::Ptr& file, const Conversion& conversion) {
  Arena arena;
  ASSIGN_OR_RETURN(Network network, IsOrtOptimizerModel(file->proto().graph())
                                        ? ConvertOptimizer(arena, file, conversion)
                                        : ConvertNetwork(arena, file, conversion.predicts));
  RETURN_IF_ERROR(arena.faults().status());
  Model& model = network.model;
  const int opset = std::max(network.source.opset, kOldestOutputOpset);
  const Values lowered = Lower(arena, model.roots(), LoweringFor(kStockOnnxRuntime, opset));
  RETURN_IF_ERROR(arena.faults().status());
  model.SetRoots(Simplify(arena, lowered, network.source.constants));
  if (std::ranges::count(model.outputs, Role::kGradient, &Port::role) > 0)
    model.SetRoots(SeedRandomness(arena, model.roots()));
  model.SetRoots(AvoidFaultsAfterLowering(arena, kStockOnnxRuntime, opset, model));
  MakeNamesUnique(model);
  return SaveInPlace(model, WithRoles({opset, file->metadata()}, model), conversion.path);
}

}  // namespace

absl::StatusOr<std::optional<ConvertedModel>> ConvertModel(Conversion conversion) {
  std::optional<ConvertedModel> converted;
  RETURN_IF_ERROR(Guarded([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const ModelFile::Ptr file,
                     conversion.content ? ModelFile::FromBytes(*std::move(conversion.content))
                                        : ModelFile::Open(conversion.path));
    if (!conversion.predicts && !NeedsConversion(file->mutable_proto())) return absl::OkStatus();
    absl::StatusOr<ConvertedModel> result = Convert(file, conversion);
    if (!result.ok()) {
      return {result.status().code(), Text(file->label(), ": ", result.status().message())};
    }
    converted = *std::move(result);
    return absl::OkStatus();
  }));
  return converted;
}

absl::StatusOr<std::optional<ConvertedModel>> ConvertToStandard(
    const std::filesystem::path& path, const std::vector<std::pair<std::string, Type>>& trainable) {
  return ConvertModel({.path = path, .trainable = trainable});
}

absl::StatusOr<Metadata> ReadMetadata(const std::filesystem::path& path) {
  Metadata metadata;
  RETURN_IF_ERROR(Guarded([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Bytes file, Bytes::OfFile(path));
    ASSIGN_OR_RETURN(metadata, MetadataOf(file, Quote(path)));
    return absl::OkStatus();
  }));
  return metadata;
}

}  // namespace onnxgrad
