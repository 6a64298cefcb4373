#include "artifacts/report.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/dim.h"
#include "base/tensor.h"
#include "base/text.h"

namespace onnxgrad {
namespace {

using Entries = std::vector<Report::Entry>;

std::string Row(const std::string& name, const std::string& detail) {
  return absl::StrFormat("  %-44s  %s\n", Printable(name), Printable(detail));
}

const std::string& ShownName(const Report::Entry& entry) {
  return entry.original_name.empty() ? entry.name : entry.original_name;
}

// How a renamed weight lies in the file; `name` is what it is called there.
std::string Storage(const Report::Entry& entry, const std::string& name) {
  if (entry.original_name.empty()) return "";
  return Text(entry.transposed ? ", stored transposed as " : ", stored as ", name);
}

}  // namespace

std::string EntryRows(const Entries& entries) {
  constexpr size_t kFew = 8;
  std::vector<std::string> names;
  for (const Report::Entry& entry : entries) names.push_back(ShownName(entry));
  const auto detail = [](const Report::Entry& entry) {
    return Text(entry.type, entry.note.empty() ? "" : ", ", entry.note);
  };
  std::string text;
  for (const NameGroup& group : GroupNames(names)) {
    const Report::Entry& first = entries[group.members[0]];
    const bool is_uniform = std::ranges::all_of(group.members, [&](size_t i) {
      return detail(entries[i]) == detail(first) && Storage(entries[i], "") == Storage(first, "");
    });
    if (group.members.size() == 1 || entries.size() <= kFew ||
        (!first.note.empty() && group.members.size() <= kFew)) {
      for (const size_t i : group.members)
        text += Row(names[i], detail(entries[i]) + Storage(entries[i], entries[i].name));
    } else if (is_uniform) {
      text += Row(group.pattern, Text(group.members.size(), " x ", detail(first),
                                      Storage(first, first.name + " etc.")));
    } else {
      text += Row(group.pattern, Count(group.members.size(), "tensor"));
    }
  }
  return text;
}

std::string WeightRows(const char* title, const Entries& entries) {
  uint64_t elements = 0;
  uint64_t bytes = 0;
  for (const Report::Entry& entry : entries) {
    const Ints dims = StaticDims(entry.type.shape).value_or(Ints{0});
    elements += ElementCount(dims).value_or(0);
    bytes += ByteSize(entry.type.dtype, dims).value_or(0);
  }
  if (entries.empty()) return Text(title, ": none\n");
  // The elements of a quantized weight may each hold several values.
  const std::string values = IsFloat(entries[0].type.dtype) ? Count(elements, "value") + ", " : "";
  return Text(title, ": ", Count(entries.size(), "tensor"), ", ", values, ByteCount(bytes), "\n",
              EntryRows(entries));
}

std::string FormatReport(const Report& report) {
  std::string text = Text("Target: ", SpellingOf(report.target), ", opset ", report.opset, "\n");
  if (!report.head_note.empty()) text += Text("New head: ", report.head_note, "\n");
  text += Text("Loss: ", report.loss,
               report.class_axis ? Text(", class axis ", *report.class_axis) : "",
               report.loss_note.empty() ? "" : ", ", report.loss_note, "\n");
  text += Text("Optimizer: ", report.optimizer, "\n");
  text += Text("Inputs:\n", EntryRows(report.inputs), "Outputs:\n", EntryRows(report.outputs));
  text += WeightRows("Trainable", report.trainable) + WeightRows("Frozen", report.frozen);
  if (!report.quantized.empty()) text += WeightRows("Quantized and frozen", report.quantized);
  if (!report.input_gradients.empty())
    text += Text("Gradients of inputs:\n", EntryRows(report.input_gradients));
  if (!report.statistics.empty()) text += WeightRows("Running statistics", report.statistics);
  if (!report.constants.empty()) text += WeightRows("No parameters", report.constants);
  if (report.step_memory) {
    text += Text("Memory of a training step: about ", ByteCount(*report.step_memory),
                 report.memory_plan.empty() ? "" : ", ", report.memory_plan, "\n");
  }
  text += report.dry_run ? "Files (a dry run; none was written):\n" : "Files:\n";
  for (const Report::File& file : report.files) text += Row(file.name, ByteCount(file.size));
  if (!report.referenced_files.empty())
    text += "Frozen weights are read from these, which must stay as they are:\n";
  for (const Report::File& file : report.referenced_files)
    text += Row(file.name, ByteCount(file.size));
  return text;
}

}  // namespace onnxgrad
