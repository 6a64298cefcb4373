#include "artifacts/other_files.h"

#include <set>

#include "parameters/repairs/repairs.h"
#include "parameters/several_files/counterparts.h"
#include "parameters/several_files/join.h"

namespace onnxgrad {

absl::Status OpenOtherFilesOfModel(Generation& g) {
  if (!g.options.other_files.empty() && g.model_path.empty())
    return BadOption("`--other-files` needs the model as a path.");
  std::set<std::filesystem::path> names = {g.model_path.filename()};
  for (const std::filesystem::path& path : g.options.other_files) {
    ASSIGN_OR_RETURN(const ModelFile::Ptr file, ModelFile::Open(path));
    std::error_code error;
    if (!std::filesystem::equivalent(file->directory(), g.files.front()->directory(), error))
      return BadOption(Quote(path), " must lie in the folder of ", Quote(g.model_path), ".");
    if (!names.insert(path.filename()).second) return BadOption(Quote(path), " is given twice.");
    g.other_files.push_back(file);
    g.files.push_back(file);
  }
  return absl::OkStatus();
}

absl::Status JoinOtherFiles(Generation& g) {
  if (g.other_files.empty()) return absl::OkStatus();
  const ModelFile::Ptr model = g.files.front();
  g.files.push_back(model);
  ASSIGN_OR_RETURN(g.files.front(), JoinFiles(*model, g.other_files));
  return absl::OkStatus();
}

absl::Status CheckOtherFiles(Generation& g) {
  if (g.other_files.empty()) return absl::OkStatus();
  std::set<std::string> tuned;
  for (const Value parameter : g.graphs.parameters.trainable) tuned.insert(parameter.def()->name);
  for (const AdapterInfo& adapter : g.manifest.adapters) {
    tuned.erase(adapter.a);
    tuned.erase(adapter.b);
    tuned.insert(adapter.weight);
  }
  std::vector<ModelFile::Ptr> files = g.other_files;
  files.push_back(g.original);
  for (const ModelFile::Ptr& file : files) {
    ModelFile repaired = *file;
    RETURN_IF_ERROR(RepairWeights(repaired).status());
    RETURN_IF_ERROR(FindCounterparts(*g.files.front(), tuned, repaired).status());
  }
  return absl::OkStatus();
}

}  // namespace onnxgrad
