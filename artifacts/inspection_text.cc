// Prints an Inspection.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "artifacts/report.h"
#include "base/text.h"
#include "checkpoint/manifest.h"
#include "onnxgrad/inspect.h"
#include "onnxgrad/messages.h"

namespace onnxgrad {
namespace {

// Keeps the first lines and the last, since a model's head comes last.
std::string Shortened(const std::string& section, size_t most_lines) {
  std::vector<std::string> lines = absl::StrSplit(section, '\n', absl::SkipEmpty());
  if (lines.size() <= most_lines) return section;
  const std::string last = lines.back();
  const size_t left_out = lines.size() - most_lines + 1;
  lines.resize(most_lines - 2);
  return Text(absl::StrJoin(lines, "\n"), "\n  ... ", left_out, " more; --json lists all\n", last,
              "\n");
}

std::string Section(const char* title, const Inspection::Entries& entries, size_t most_lines) {
  return entries.empty() ? "" : Shortened(Text(title, ":\n", EntryRows(entries)), most_lines);
}

// Layers are shown without the types of their weights, which stand above.
std::string AdaptableLayers(const Inspection::Entries& layers) {
  if (layers.empty()) return "";
  std::vector<std::string> names;
  for (const Report::Entry& layer : layers) names.push_back(layer.name);
  std::string text = Text("Layers for --lora: ", layers.size(), "\n");
  for (const NameGroup& group : GroupNames(names)) {
    const std::string& note = layers[group.members[0]].note;
    const bool is_uniform =
        std::ranges::all_of(group.members, [&](size_t i) { return layers[i].note == note; });
    text += absl::StrFormat("  %-44s  %s\n", Printable(group.pattern),
                            group.members.size() == 1 ? note
                            : is_uniform              ? Text(group.members.size(), " x ", note)
                                                      : Count(group.members.size(), "layer"));
  }
  return Shortened(text, 10);
}

// A dash needs no quotes, and they would only clutter the options.
std::string CommandLine(const std::vector<std::string>& words) {
  return absl::StrJoin(words, " ", [](std::string* line, const std::string& word) {
    const std::string dashless = absl::StrReplaceAll(word, {{"-", "_"}});
    *line += AsArgument(dashless) == dashless ? word : AsArgument(word);
  });
}

}  // namespace

std::string FormatInspection(const Inspection& inspection) {
  std::string text =
      Text("Opset ", inspection.opset, inspection.producer.empty() ? "" : ", written by ",
           Printable(inspection.producer), "\n");
  text += Section("Inputs", inspection.inputs, 6) + Section("Outputs", inspection.outputs, 5);
  text += Shortened(WeightRows("Parameters", inspection.parameters), 9);
  if (!inspection.quantized.empty())
    text += Shortened(WeightRows("Quantized", inspection.quantized), 5);
  text += AdaptableLayers(inspection.adaptable);
  text += Section("Raw scores", inspection.scores, 4) + Section("Features", inspection.features, 4);
  if (inspection.command.empty())
    return Text(text, "It cannot train as it is: ", SpellOptions(inspection.obstacle), "\n");
  if (!inspection.warnings.empty())
    text += Text("The command gives ", Count(inspection.warnings.size(), "warning"), ".\n");
  return Text(text, "To start (the loss is a guess; choose the one for your task):\n  ",
              CommandLine(inspection.command), "\n");
}

std::string FormatInspectionAsJson(const Inspection& inspection) {
  using Json = nlohmann::ordered_json;
  Json json = {{"producer", inspection.producer}, {"opset", inspection.opset}};
  for (const auto& [key, entries] :
       {std::pair("inputs", &inspection.inputs), std::pair("outputs", &inspection.outputs),
        std::pair("parameters", &inspection.parameters),
        std::pair("quantized", &inspection.quantized),
        std::pair("adaptable", &inspection.adaptable), std::pair("scores", &inspection.scores),
        std::pair("features", &inspection.features)}) {
    json[key] = Json::parse(FormatEntries(*entries));
  }
  json["command"] = inspection.command.empty() ? Json() : Json(CommandLine(inspection.command));
  json["warnings"] = Json::array();
  for (const std::string& warning : inspection.warnings) json["warnings"] += SpellOptions(warning);
  json["obstacle"] = inspection.obstacle.empty() ? Json() : Json(SpellOptions(inspection.obstacle));
  return json.dump(1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace onnxgrad
