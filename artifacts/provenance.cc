#include "artifacts/provenance.h"

#include <algorithm>

#include "artifacts/exporters.h"
#include "artifacts/patterns.h"

namespace onnxgrad {

bool IsNumberedName(const std::string& name) {
  // TorchScript's name for a value that it lacks one for is "onnx::<reader>_<number>".
  const size_t number = name.starts_with("onnx::") ? name.rfind('_') + 1
                        : name.starts_with("val_") ? 4
                                                   : 0;
  return number < name.size() && name.find_first_not_of("0123456789", number) == std::string::npos;
}

std::string WithoutQuantizationSuffix(const std::string& name) {
  for (const std::string suffix : {"_quantized", "_DQ_Q4", "_DQ_Q8", "_Q2", "_Q4", "_Q8"}) {
    if (name.ends_with(suffix)) return name.substr(0, name.size() - suffix.size());
  }
  return name;
}

std::string ModuleOf(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

std::string LeafOf(const std::string& name) { return name.substr(name.rfind('.') + 1); }

std::string JoinName(const std::string& module, const std::string& leaf) {
  return module.empty() ? leaf : Text(module, ".", leaf);
}

bool IsRecurrent(const Node& node) { return node.Is("LSTM") || node.Is("GRU") || node.Is("RNN"); }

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
  return weight.def()->name == name || std::ranges::count(Of(weight).names, name) > 0;
}

bool ExportRecord::Matches(Value weight, const std::string& glob) const {
  const auto matches = [&glob](const std::string& name) { return MatchesGlob(glob, name); };
  return matches(weight.def()->name) || std::ranges::any_of(Of(weight).names, matches);
}

std::string ExportRecord::ExplainAbsence(const std::string& pattern) const {
  auto found = absent.find(pattern);
  if (found == absent.end()) {
    found = std::ranges::find_if(
        absent, [&](const auto& entry) { return MatchesGlob(pattern, entry.first); });
  }
  if (found != absent.end())
    return Text(" The parameter ", Quote(found->first), " ", found->second);

  // TorchScript keeps no list of the parameters, so this is all that can be said.
  const std::string leaf = LeafOf(pattern);
  const bool folds_batch_norm = std::ranges::any_of(weights, [](const auto& entry) {
    return entry.second.kind == Provenance::Kind::kWithBatchNorm;
  });
  if (exporter != Exporter::kTorchScript || (leaf != "weight" && leaf != "bias")) return "";
  return Text(" If it is one of named_parameters(), the export dropped it as unused or tied",
              folds_batch_norm
                  ? Text(", or folded its BatchNorm into the layer before it. ", HowNotToFold())
                  : ".");
}

std::string ExportRecord::HowToKeepApart() const {
  return exporter == Exporter::kDynamo
             ? HowNotToFold()
             : "Export with training=torch.onnx.TrainingMode.TRAINING and "
               "do_constant_folding=False.";
}

std::string ExportRecord::HowNotToFold() const {
  if (exporter == Exporter::kDynamo) return "Export with optimize=False.";
  if (exporter == Exporter::kTorchScript) return "Export with do_constant_folding=False.";
  return "Export with optimize=False (dynamo) or do_constant_folding=False (TorchScript).";
}

ExportRecord ReadExportRecord(const ImportedModel& model, const onnx::ModelProto& proto) {
  ExportRecord record;
  for (const Initializer& initializer : model.initializers) {
    const std::string& name = initializer.value.def()->name;
    const std::string plain = WithoutQuantizationSuffix(name);
    if (IsNumberedName(plain)) {
      record.weights[initializer.value.def()].kind = Provenance::Kind::kUnknown;
    } else if (plain != name && !IsFloat(initializer.value.dtype())) {
      record.weights[initializer.value.def()].names = {plain};
    }
  }
  const std::vector<const Node*> nodes = AllNodes(ValuesOf(model.outputs));
  ReadDynamoTraces(model, proto.graph(), nodes, record);
  if (record.exporter != ExportRecord::Exporter::kDynamo) ReadTorchScriptTraces(nodes, record);
  return record;
}

void AddOriginalNames(const ImportedModel& model, const ExportRecord& record, Report& report) {
  absl::flat_hash_map<std::string, Value> weights;
  for (const Initializer& weight : model.initializers)
    weights.emplace(weight.value.def()->name, weight.value);
  for (auto* entries : {&report.trainable, &report.frozen, &report.statistics, &report.constants}) {
    for (Report::Entry& entry : *entries) {
      const auto weight = weights.find(entry.name);
      if (weight == weights.end()) continue;
      entry.original_name = record.OriginalName(weight->second);
      entry.transposed = !entry.original_name.empty() && record.Of(weight->second).transposed;
    }
  }
}

}  // namespace onnxgrad
