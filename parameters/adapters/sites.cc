#include "parameters/adapters/sites.h"

#include <map>

#include "absl/strings/match.h"
#include "parameters/names.h"

namespace onnxgrad {
namespace {

using Sites = std::vector<AdapterSite>;

// The module that the weight is named after. Of a tied weight's names, only one fits each layer.
std::string ModuleByName(const AdapterSite& site, const ExportRecord& record, bool is_tied) {
  const Provenance& provenance = record.Of(site.weight());
  if (provenance.kind != Provenance::Kind::kCopy) return "";
  // An adapter that several modules share is no one module's.
  const std::set<std::string>& readers =
      site.is_linear() ? provenance.linear_layers : provenance.embeddings;
  if (!readers.empty()) return readers.size() == 1 ? *readers.begin() : "";
  std::vector<std::string> names = provenance.names;
  names.push_back(site.weight().def()->name);
  for (const std::string& name : names) {
    if (!name.ends_with(".weight") || name.ends_with(".MatMul.weight")) continue;
    const std::string leaf = LeafOf(ModuleOf(name));
    const bool names_table =
        (absl::StrContains(leaf, "emb") && leaf != "embed_out") || IsOneOf(leaf, {"wte", "shared"});
    if (!is_tied || names_table != site.is_linear()) return ModuleOf(name);
  }
  return "";
}

// Adds the site under its module's name, and then its parts.
void AddNamed(AdapterSite site, const ExportRecord& record, bool is_tied, Sites& sites) {
  const auto modules = record.modules.find(site.weight().def());
  if (modules == record.modules.end()) {
    site.module = ModuleByName(site, record, is_tied);
    site.fan_in_fan_out = site.is_linear() && !site.module.empty() &&
                          site.layer.rows_are_outputs == record.Of(site.weight()).transposed;
    sites.push_back(std::move(site));
    return;
  }
  const size_t whole = sites.size();
  sites.push_back(site);
  for (const SourceModule& module : modules->second) {
    if (module.is_embedding == site.is_linear()) continue;
    sites[whole].is_module_assumed = site.is_module_assumed = module.is_assumed;
    if (module.end_output == 0) {
      sites[whole].module = module.name;
      continue;
    }
    sites[whole].has_parts = true;
    AdapterSite& part = sites.emplace_back(site);
    part.module = module.name;
    part.first_output = module.first_output;
    part.end_output = module.end_output;
  }
}

}  // namespace

Sites FindAdapterSites(const ImportedModel& model, const ExportRecord& record) {
  absl::flat_hash_map<const ValueDef*, std::map<LayerKind, AdapterSite>> by_weight;
  for (const Node* node : AllNodes(model.roots())) {
    const std::optional<WeightProduct> layer = AsWeightLayer(*node);
    if (!layer || layer->input_size <= 0 || layer->output_size <= 0) continue;
    const AdapterSite first_use{.layer = *layer, .end_output = layer->output_size};
    AdapterSite& site =
        by_weight[layer->operand.weight.def()].try_emplace(layer->kind, first_use).first->second;
    for (const Value step : layer->operand.steps) site.step_names.push_back(step.def()->name);
  }
  ValueSet heads;
  for (const Port& output : model.outputs) {
    if (const auto head = HeadOf(output.value)) heads.insert(head->operand.weight.def());
  }
  Sites sites;
  const auto add = [&](Value weight, bool is_parameter) {
    const auto entry = by_weight.extract(weight.def());
    if (!entry) return;
    for (auto& [kind, site] : entry.mapped()) {
      site.is_parameter = is_parameter;
      site.is_head = site.is_linear() && heads.contains(weight.def());
      AddNamed(site, record, /*is_tied=*/entry.mapped().size() > 1, sites);
    }
  };
  for (const Initializer& weight : model.initializers) {
    if (!weight.is_fresh) add(weight.value, record.Of(weight.value).is_parameter != false);
  }
  for (const Value constant : model.constants) add(constant, false);
  return sites;
}

const char* NameOf(LayerKind kind) {
  return kind == LayerKind::kLinear      ? "linear"
         : kind == LayerKind::kEmbedding ? "embedding"
                                         : "convolution";
}

std::string NameOf(const AdapterSite& site, const ExportRecord& record) {
  return site.module.empty() ? record.PreferredName(site.weight()) : site.module;
}

}  // namespace onnxgrad
