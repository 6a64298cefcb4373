#include "artifacts/summary.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/dtype.h"
#include "optim/update.h"
#include "parameters/adapters/choose.h"
#include "passes/memory/footprint.h"

namespace onnxgrad {
namespace {

std::vector<Report::Entry> EntriesOf(const Values& values) {
  std::vector<Report::Entry> entries;
  for (const Value value : values) entries.push_back({value.def()->name, value.type()});
  return entries;
}

std::vector<Report::Entry> EntriesOf(const Ports& ports) {
  std::vector<Report::Entry> entries;
  for (const Port& port : ports) entries.push_back({port.name, port.type});
  return entries;
}

// The weights, the gradients, the optimizer's state and the activations at their peak, on
// onnxruntime. Nothing unless all dims are numbers.
std::optional<uint64_t> EstimateStepMemory(const Model& training,
                                           const std::optional<Optimizer>& optimizer) {
  // Measured on onnxruntime 1.32: what its session holds for a node, and its arena's slack.
  constexpr uint64_t kBytesPerNode = 6U << 10U;
  constexpr uint64_t kSlackDivisor = 8;
  const std::vector<const Node*> nodes = AllNodes(training.roots());
  std::optional<uint64_t> total = PeakBytes(training.roots());
  if (total) *total += *total / kSlackDivisor + nodes.size() * kBytesPerNode;
  const auto add = [&total](Value value) {
    const std::optional<uint64_t> size = ExactBytes(value);
    total = total && size ? std::optional(*total + *size) : std::nullopt;
  };
  for (const Port& port : training.inputs) {
    add(port.value);
    if (!total || !optimizer || port.role != Role::kParameter) continue;
    for (const auto& [name, state] : InitialState(*optimizer, port.value)) add(state);
  }
  std::ranges::for_each(Initializers(training), add);
  return total;
}

const char* DescribePlan(Rebuilt rebuilt) {
  switch (rebuilt) {
    case Rebuilt::kNothing:
      return "";
    case Rebuilt::kCheapNodes:
      return "rebuilding what lies between the layers";
    case Rebuilt::kHalfOfLayers:
      return "rebuilding half of the layers, and what lies between the others";
    case Rebuilt::kLayers:
      return "rebuilding all that pays, as --recompute does";
    case Rebuilt::kAttention:
      return "rebuilding the layers and their attention";
  }
  return "";
}

void FillReport(Generation& g) {
  const Parameters& parameters = g.graphs.parameters;
  const Settings& loss = g.manifest.loss;
  Report& report = g.report;
  report.target = g.options.target;
  report.dry_run = g.options.dry_run;
  report.inputs = EntriesOf(g.graphs.training.inputs);
  report.outputs = EntriesOf(g.graphs.training.outputs);
  report.loss = std::get<std::string>(loss.at("type"));
  if (loss.contains("class_axis")) report.class_axis = std::get<int64_t>(loss.at("class_axis"));
  if (loss.contains("activation")) {
    const std::string raw =
        loss.contains("raw_scores") ? std::get<std::string>(loss.at("raw_scores")) : "";
    report.loss_note = Text(!loss.contains("raw_scores") ? "of the probabilities from"
                            : raw.empty() ? "of the raw scores before"
                                          : Text("of the raw scores ", Quote(raw), " before"),
                            " the model's ", std::get<std::string>(loss.at("activation")));
  }
  report.optimizer = std::get<std::string>(g.manifest.optimizer.at("type"));
  report.trainable = EntriesOf(parameters.trainable);
  report.input_gradients = EntriesOf(parameters.inputs);
  report.frozen = EntriesOf(parameters.frozen);
  report.statistics = EntriesOf(parameters.statistics);
  for (const auto& [value, reason] : parameters.constants)
    report.constants.push_back({value.def()->name, value.type(), reason});
  report.quantized = QuantizedWeights(g.model);
  report.step_memory = EstimateStepMemory(g.models.training, g.optimizer);
  report.memory_plan = DescribePlan(g.rebuilt);
  AddOriginalNames(g.model, g.record, report);
}

}  // namespace

std::vector<Report::Entry> QuantizedWeights(const ImportedModel& model) {
  absl::flat_hash_map<const ValueDef*, std::string> notes;
  for (const Node* node : AllNodes(ValuesOf(model.outputs))) {
    if (!node->IsMicrosoft("MatMulNBits") && !node->IsMicrosoft("GatherBlockQuantized")) continue;
    if (const std::optional<WeightProduct> layer = AsWeightLayer(*node)) {
      notes[layer->operand.weight.def()] =
          Text(View(*node).Int("bits", 4), "-bit ", Ints{layer->input_size, layer->output_size});
    }
  }
  std::vector<Report::Entry> entries;
  for (const Initializer& initializer : model.initializers) {
    const Value weight = initializer.value;
    const bool is_zero_point =
        absl::StrContains(weight.def()->name, "zero_point") || weight.def()->name.ends_with("_zp");
    const bool is_narrow = QuantizedRange(weight.dtype()) && BitWidth(weight.dtype()) <= 16;
    if (notes.contains(weight.def()) || (is_narrow && weight.rank() > 1 && !is_zero_point))
      entries.push_back({weight.def()->name, weight.type(), notes[weight.def()]});
  }
  return entries;
}

absl::Status Summarize(Generation& g) {
  Manifest& manifest = g.manifest;
  manifest.optimizer = g.optimizer
                           ? g.optimizer->settings
                           : Settings{{"type", g.options.custom_optimizer ? "custom" : "none"}};
  manifest.recompute |= g.rebuilt != Rebuilt::kNothing;
  FillReport(g);
  manifest.generator = "onnxgrad " + Version();
  manifest.target = g.report.target;
  manifest.opset = g.report.opset;
  if (!g.options.lora.empty()) {
    const AdapterSettings lora = AdapterSettingsFrom(g.options);
    manifest.lora = {{"rank", lora.rank}, {"alpha", lora.alpha}, {"seed", lora.seed}};
  }

  manifest.trainable = g.report.trainable;
  manifest.frozen = g.report.frozen;
  manifest.statistics = g.report.statistics;
  manifest.constants = g.report.constants;
  std::ranges::copy(g.graphs.parameters.repairs, std::back_inserter(manifest.repairs));
  manifest.forward_outputs = InfoOf(g.model.outputs);
  return absl::OkStatus();
}

}  // namespace onnxgrad
