#include "parameters/provenance.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/patterns.h"
#include "parameters/exporter.h"
#include "parameters/names.h"

namespace onnxgrad {
namespace {

void LinkRepairedWeights(const ImportedModel& model, ExportRecord& record) {
  absl::flat_hash_map<std::string, Value> weights;
  for (const Initializer& weight : model.initializers)
    weights.emplace(weight.value.def()->name, weight.value);
  for (const WeightRepair& repair : record.repairs.made) {
    const auto source = weights.find(repair.source);
    if (source == weights.end()) continue;
    if (repair.kind == WeightRepair::kShare)
      record.weights[source->second.def()].stored_names.push_back(repair.name);
    const auto added = weights.find(repair.name);
    if (added == weights.end()) continue;
    Provenance& provenance = record.weights[added->second.def()];
    provenance.split_from = source->second;
    // A name from PyTorch means one parameter. Any other means all that the tensor stood for.
    const bool names_one_parameter = (record.names_sources || record.names_only_module_tensors) &&
                                     !IsNumberedName(WithoutToolSuffixes(repair.source));
    if (repair.kind == WeightRepair::kSplit && !names_one_parameter)
      provenance.stored_names.push_back(repair.source);
  }
}

}  // namespace

const Provenance& ExportRecord::Of(Value weight) const {
  static const Provenance& kAsNamed = *new Provenance;
  const auto found = weights.find(weight.def());
  return found == weights.end() ? kAsNamed : found->second;
}

std::string ExportRecord::OriginalName(Value weight) const {
  const Provenance& provenance = Of(weight);
  const bool is_renamed = provenance.kind == Provenance::Kind::kCopy && !provenance.names.empty() &&
                          provenance.names[0] != weight.def()->name;
  return is_renamed ? provenance.names[0] : "";
}

std::string ExportRecord::PreferredName(Value weight) const {
  const std::string original = OriginalName(weight);
  return original.empty() ? weight.def()->name : original;
}

std::string ExportRecord::Label(Value weight) const {
  const std::string& name = weight.def()->name;
  const std::vector<std::string>& names = Of(weight).names;
  if (names.empty() || names[0] == name) return Quote(name);
  return Text(Quote(name), " (", Printable(names[0]), ")");
}

bool ExportRecord::IsCalled(Value weight, const std::string& name) const {
  return weight.def()->name == name || std::ranges::count(Of(weight).names, name) > 0 ||
         std::ranges::count(Of(weight).stored_names, name) > 0;
}

bool ExportRecord::Matches(Value weight, const std::string& glob) const {
  const auto matches = [&glob](const std::string& name) { return MatchesGlob(glob, name); };
  return matches(weight.def()->name) || std::ranges::any_of(Of(weight).names, matches) ||
         std::ranges::any_of(Of(weight).stored_names, matches);
}

std::string ExportRecord::ExplainAbsence(const std::string& pattern) const {
  auto found = absent.find(pattern);
  if (found == absent.end()) {
    found = std::ranges::find_if(
        absent, [&](const auto& entry) { return MatchesGlob(pattern, entry.first); });
  }
  if (found != absent.end())
    return Text(" The parameter ", Quote(found->first), " ", found->second.explanation);

  // Without a list of the parameters, this is all that can be said.
  const std::string leaf = LeafOf(pattern);
  const bool folds_batch_norm = std::ranges::any_of(weights, [](const auto& entry) {
    return entry.second.kind == Provenance::Kind::kWithBatchNorm;
  });
  if (!drops_without_trace || (leaf != "weight" && leaf != "bias")) return "";
  return Text(" If it is one of named_parameters(), the export dropped it as unused or tied",
              folds_batch_norm
                  ? Text(", or folded its BatchNorm into the layer before it. ", how_not_to_fold)
                  : ".");
}

ExportRecord ReadExportRecord(const ImportedModel& model, const onnx::ModelProto& proto,
                              const std::filesystem::path& folder, Repairs repairs) {
  ExportRecord record;
  record.repairs = std::move(repairs);
  record.has_unbiased_running_variance = proto.producer_name() == "pytorch";
  for (const Initializer& initializer : model.initializers) {
    const std::string& name = initializer.value.def()->name;
    const std::string plain = WithoutToolSuffixes(name);
    if (IsNumberedName(plain)) {
      record.weights[initializer.value.def()].kind = Provenance::Kind::kUnknown;
    } else if (plain != name &&
               (!IsFloat(initializer.value.dtype()) || absl::StrContains(name, "_merged_"))) {
      record.weights[initializer.value.def()].names = {plain};
    }
  }
  const ExportedFile file{proto, model, AllNodes(ValuesOf(model.outputs)), folder};
  for (const Exporter& exporter : AllExporters()) exporter.read(file, record);
  LinkRepairedWeights(model, record);
  return record;
}

void AddOriginalNames(const ImportedModel& model, const ExportRecord& record, Report& report) {
  absl::flat_hash_map<std::string, Value> weights;
  for (const Initializer& weight : model.initializers)
    weights.emplace(weight.value.def()->name, weight.value);
  for (auto* entries : {&report.trainable, &report.frozen, &report.statistics, &report.constants,
                        &report.quantized}) {
    for (Report::Entry& entry : *entries) {
      const auto weight = weights.find(entry.name);
      if (weight == weights.end()) continue;
      entry.original_name = record.OriginalName(weight->second);
      entry.transposed = !entry.original_name.empty() && record.Of(weight->second).transposed;
    }
  }
}

}  // namespace onnxgrad
