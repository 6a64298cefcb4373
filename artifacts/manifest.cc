#include "artifacts/manifest.h"

#include "artifacts/adapters.h"
#include "artifacts/options.h"
#include "ir/dim.h"
#include "nlohmann/json.hpp"

namespace onnxgrad {
namespace {

using Json = nlohmann::ordered_json;

Json TensorJson(const std::string& name, const Type& type) {
  Json shape;
  if (type.shape) {
    shape = Json::array();
    for (const Dim& dim : *type.shape) {
      shape.push_back(dim.constant()    ? Json(*dim.constant())
                      : IsResolved(dim) ? Json(dim.ToString())
                                        : Json());
    }
  }
  Json json = {{"name", name}, {"dtype", ToString(type.dtype)}, {"shape", shape}};
  if (type.is_sequence) json["sequence"] = true;
  if (type.is_optional) json["optional"] = true;
  return json;
}

Json PortsJson(const Ports& ports) {
  Json list = Json::array();
  for (const Port& port : ports) {
    Json& json = list.emplace_back(TensorJson(port.name, port.type));
    json["role"] = port.role;
    if (!port.subject.empty()) json["of"] = port.subject;
  }
  return list;
}

Json EntriesJson(const std::vector<Report::Entry>& entries) {
  Json list = Json::array();
  for (const Report::Entry& entry : entries) {
    Json& json = list.emplace_back(TensorJson(entry.name, entry.type));
    if (!entry.note.empty()) json["reason"] = entry.note;
    if (entry.original_name.empty()) continue;
    json["original_name"] = entry.original_name;
    json["transposed"] = entry.transposed;
  }
  return list;
}

Json LossJson(const Report& report, const Options& options) {
  Json json = {{"type", report.loss}, {"output", report.outputs.front().name}};
  if (options.loss != LossType::kNone)
    json["reduction"] = NameOf(ReductionNames(), options.reduction.value_or(Reduction::kMean));
  if (report.class_axis) {
    json["class_axis"] = *report.class_axis;
    json["ignored_labels"] = IgnoredLabels(options);
    json["label_smoothing"] = options.label_smoothing.value_or(0);
  }
  return json;
}

Json OptimizerJson(const OptimizerSettings& settings) {
  Json json = {{"type", NameOf(OptimizerNames(), settings.type)}};
  if (settings.type == OptimizerType::kNone) return json;
  if (settings.type == OptimizerType::kAdamW) {
    json["mode"] = NameOf(AdamWModeNames(), settings.mode);
    json["betas"] = {settings.beta1, settings.beta2};
    json["eps"] = settings.eps;
    json["bias_correction"] = settings.bias_correction;
  } else {
    json["momentum"] = settings.momentum;
  }
  json["weight_decay"] = settings.weight_decay;
  json["clip_grad_norm"] = settings.clip_grad_norm ? Json(*settings.clip_grad_norm) : Json();
  return json;
}

}  // namespace

std::string FormatManifest(const Report& report, const Options& options,
                           const OptimizerSettings& optimizer,
                           const std::vector<ManifestModel>& models, const Ports& forward_outputs,
                           const std::string& checkpoint_file) {
  Json json = {{"format_version", kManifestFormatVersion},
               {"generator", "onnxgrad " + Version()},
               {"target", NameOf(TargetNames(), report.target)},
               {"opset", report.opset},
               {"loss", LossJson(report, options)},
               {"optimizer", OptimizerJson(optimizer)},
               {"checkpoint", checkpoint_file}};
  json["forward_outputs"] = PortsJson(forward_outputs);
  if (!options.lora.empty()) {
    const AdapterSettings lora = AdapterSettingsFrom(options);
    json["lora"] = {{"rank", lora.rank}, {"alpha", lora.alpha}, {"seed", lora.seed}};
  }
  if (options.custom_optimizer) json["optimizer"]["type"] = report.optimizer;
  json["parameters"] = {{"trainable", EntriesJson(report.trainable)},
                        {"frozen", EntriesJson(report.frozen)},
                        {"statistics", EntriesJson(report.statistics)},
                        {"constants", EntriesJson(report.constants)}};
  for (const auto& [model, file, ir_version] : models) {
    json["models"][model->name] = {{"file", file},
                                   {"ir_version", ir_version},
                                   {"inputs", PortsJson(model->inputs)},
                                   {"outputs", PortsJson(model->outputs)}};
  }
  for (const Report::File& file : report.files)
    json["files"].push_back({{"name", file.name}, {"size", file.size}});
  if (!options.stop_gradient.empty()) json["stop_gradient"] = options.stop_gradient;
  json["referenced_files"] = Json::array();
  for (const Report::File& file : report.referenced_files) {
    json["referenced_files"].push_back({{"name", file.name}, {"size", file.size}});
  }
  return json.dump(1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

bool IsForeignManifest(const std::string& text) {
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return json.is_object() && !json.empty() && !json.contains("format_version");
}

}  // namespace onnxgrad
