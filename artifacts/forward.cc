#include "artifacts/forward.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "artifacts/no_cache.h"
#include "autograd/function_rules.h"
#include "loss/objective.h"
#include "parameters/constant_weights.h"
#include "parameters/recorded_calls.h"

namespace onnxgrad {
namespace {

ImportOptions ImportSettings(const Generation& g) {
  const auto has_rule = [&rules = g.custom_rules.rules()](const std::string& domain,
                                                          const std::string& name) {
    const auto found = rules.find({domain, name});
    return found != rules.end() && found->second;
  };
  return {.dims = g.options.dims, .keeps_call = has_rule};
}

std::optional<Shape> ShapeBeforePinning(const Generation& g, const std::string& name) {
  const ImportedModel& model = g.model;
  if (g.options.dims.empty()) return model.values.at(name).type().shape;
  Arena scratch;
  const absl::StatusOr<ImportedModel> unpinned = ImportModel(scratch, g.files.front(), {});
  const bool is_there = unpinned.ok() && unpinned->values.contains(name);
  return (is_there ? *unpinned : model).values.at(name).type().shape;
}

// A label such as "past + 1" is not taken for arithmetic, so pinning `past` leaves it open.
void WarnOfUnpinnedLabels(const ImportedModel& model, const std::string& pinned,
                          std::vector<std::string>& warnings) {
  for (const Port& port : model.inputs) {
    for (const Dim& dim : port.value.type().shape.value_or(Shape())) {
      const std::string label = dim.ToString();
      if (!model.dim_names.contains(label) || label.find_first_of("+-*/") == std::string::npos ||
          !absl::StrContains(label, pinned))
        continue;
      std::string warning =
          Text("the dim ", Quote(label), " stays symbolic. To pin it, add `--dim ",
               QuoteArgument(label + "=SIZE"), "`.");
      if (std::ranges::count(warnings, warning) == 0) warnings.push_back(std::move(warning));
    }
  }
}

}  // namespace

absl::Status LoadRules(Generation& g) {
  for (const std::filesystem::path& path : g.options.custom_grads) {
    ASSIGN_OR_RETURN(g.files.emplace_back(), ModelFile::OpenBinaryOrText(path));
    RETURN_IF_ERROR(AddFunctionRules(g.files.back(), g.custom_rules, g.report.warnings));
  }
  for (const auto& [key, rule] : g.options.gradients.rules())
    g.custom_rules.Add(key.first, key.second, rule);
  g.rules.emplace(g.custom_rules);
  return absl::OkStatus();
}

absl::Status ReadModel(Generation& g) {
  ModelFile& file = *g.files.front();
  ASSIGN_OR_RETURN(Repairs repairs, RepairWeights(file));
  RestoreTrainingMode(file.mutable_proto());
  ASSIGN_OR_RETURN(g.model, g.options.no_cache
                                ? ImportWithoutCache(g.arena, g.files.front(), ImportSettings(g))
                                : ImportModel(g.arena, g.files.front(), ImportSettings(g)));
  if (const int64_t caches = std::ranges::count_if(g.model.inputs, IsCacheInput); caches > 0) {
    g.report.warnings.push_back(Text("each step must feed a key-value cache (",
                                     Count(caches, "input"),
                                     "). To train on whole sequences, give `--no-cache`."));
  }
  TakeWeightsFromConstants(file.proto(), g.model);
  g.record = ReadExportRecord(g.model, file.proto(), file.directory(), std::move(repairs));
  RETURN_IF_ERROR(
      StopRecordedGradients(g.arena, file.proto(), !g.options.stop_gradient.empty(), g.model));
  g.manifest.stop_gradient = TensorsToStop(g.model, g.record, g.options);
  return absl::OkStatus();
}

absl::Status AddLoss(Generation& g) {
  LossModel loss_model{.import_options = ImportSettings(g)};
  if (!g.options.loss_model.empty()) {
    ASSIGN_OR_RETURN(loss_model.file, ModelFile::OpenBinaryOrText(g.options.loss_model));
    g.files.push_back(loss_model.file);
  }
  const auto unpinned = [&g](const std::string& name) { return ShapeBeforePinning(g, name); };
  ASSIGN_OR_RETURN(Objective objective, AttachLoss(g.arena, g.model, loss_model, unpinned,
                                                   g.options, g.report.warnings));
  g.manifest.loss = std::move(objective.settings);
  g.forward = std::move(objective.model);
  g.roots = ValuesOf(g.forward.outputs);
  return absl::OkStatus();
}

absl::Status CheckPinnedDims(Generation& g) {
  const std::vector<std::string> known(g.model.dim_names.begin(), g.model.dim_names.end());
  Faults faults;
  for (const auto& [name, size] : g.options.dims) {
    WarnOfUnpinnedLabels(g.model, name, g.report.warnings);
    if (g.model.dim_names.contains(name)) continue;
    faults.Add(UnknownName(
        "`--dim`: no input has a dimension ", Quote(name), ".", DidYouMean(name, known),
        known.empty() ? " None has a name." : Text(" The inputs have ", QuoteAll(known, 12), ".")));
  }
  return faults.status();
}

}  // namespace onnxgrad
