// Runs the export while a set is generated, with placeholders for the checkpoint's tensors, and
// writes down where each byte of the result comes from. checkpoint/export_plan.h follows the plan.

#ifndef ONNXGRAD_EXPORT_PLAN_H_
#define ONNXGRAD_EXPORT_PLAN_H_

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "export/job.h"

namespace onnxgrad {

struct SetToPlan {
  std::string prefix;
  const Manifest& manifest;
  const Model& eval_model;
  const Checkpoint& checkpoint;

  // The files that hold the frozen weights: those of the set, and by their names in the set those
  // that it reads in place.
  std::vector<OutputFile> files;
  std::map<std::filesystem::path, std::string> referenced_files;

  // Unedited; planning takes it apart. Null if it is not at hand.
  ModelFile::Ptr original;

  // For an adopted set that records no original: its eval model, and that model's frozen inputs.
  ModelFile::Ptr adopted_eval_model;
  Values adopted_frozen;
};

struct PlannedExport {
  Manifest::ExportPlan description;
  std::vector<OutputFile> files;
};

// Never fails, since a set trains without a plan. The description then tells the obstacle.
PlannedExport PlanExport(const SetToPlan& set);

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_PLAN_H_
