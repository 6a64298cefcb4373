// Chooses the way to export, and writes its files.

#include "onnxgrad/export.h"

#include <algorithm>

#include "artifacts/export/from_eval_model.h"
#include "artifacts/export/from_original.h"
#include "artifacts/export/original.h"
#include "artifacts/export/peft.h"
#include "artifacts/export/trained_weights.h"
#include "targets/onnxblock.h"

namespace onnxgrad {
namespace {

namespace fs = std::filesystem;
using Files = std::vector<OutputFile>;

absl::StatusOr<std::optional<Files>> FromOriginal(ExportJob& job, const std::string& name) {
  ASSIGN_OR_RETURN(const ModelFile::Ptr original, OpenOriginal(job));
  return EditOriginal(job, original, name);
}

absl::StatusOr<Files> WholeModel(ExportJob& job, const std::string& name) {
  if (!job.options.model.empty() || (job.set.manifest && job.set.manifest->original)) {
    absl::StatusOr<std::optional<Files>> files = FromOriginal(job, name);
    if (IsObstacle(files.status())) {
      job.report.warnings.push_back(
          Text("the export is made from the eval model, so it may be slower than the original, "
               "and has the artifacts' operators and inputs: ",
               files.status().message(), "."));
    } else if (!files.ok()) {
      return files.status();
    } else if (std::optional<Files>& edited = *files) {
      return *std::move(edited);
    }
  }
  return CutEvalModel(job, name);
}

absl::StatusOr<Files> Adapters(ExportJob& job) {
  const ExportOptions& options = job.options;
  if (!job.set.manifest || job.set.manifest->adapters.empty()) {
    return Refusal(
        "this --format holds adapters, but no manifest of these artifacts describes any. Export "
        "the whole model; or generate the artifacts again with --lora, and give that folder.");
  }
  if (options.format == ExportFormat::kPeft) {
    if (!options.output_names.empty() || options.external_data)
      return BadOption("--format peft writes no model. Drop --output-name and --external-data.");
    return PeftFiles(job);
  }
  ASSIGN_OR_RETURN(std::optional<Files> files, FromOriginal(job, "model.onnx"));
  if (files) return *std::move(files);
  return UnknownName("--output-name: with --format onnx-adapter, name tensors of the original.");
}

absl::Status Export(ExportJob& job, fs::path output) {
  const bool is_model = job.options.format == ExportFormat::kOnnx;
  absl::StatusOr<Files> made = is_model ? WholeModel(job, output.filename()) : Adapters(job);
  if (IsObstacle(made.status()))
    return Refusal("the adapters cannot be written in this --format: ", made.status().message(),
                   ".");
  ASSIGN_OR_RETURN(Files files, std::move(made));
  // A data file must lie beside the path by which the model is opened, so then a link is replaced.
  if (is_model && files.size() == 1) {
    output = FollowLinks(output);
    files[0].name = output.filename();
  }
  const fs::path folder = is_model ? output.parent_path() : output;
  for (const OutputFile& file : files) job.report.files.push_back({file.name, file.content.size()});
  for (std::string& warning : job.report.warnings) warning = Printable(warning);
  std::ranges::copy(job.eval_file->paths(), std::back_inserter(job.set.files));
  if (job.set.manifest) {
    for (const Report::File& file : job.set.manifest->referenced_files)
      job.set.files.push_back(job.set.eval_model.parent_path() / file.name);
  }
  RETURN_IF_ERROR(CheckOutputFolder(folder, files, job.set.files));
  return WriteOutputFolder(folder, files, job.options.on_progress);
}

}  // namespace

absl::StatusOr<ExportReport> ExportModel(const fs::path& artifacts, const fs::path& output,
                                         const ExportOptions& options) {
  ExportOptions settled = options;
  ExportJob job{settled};
  RETURN_IF_ERROR(Guarded([&]() -> absl::Status {
    if (options.format == ExportFormat::kOnnx && !output.has_filename())
      return BadOption(Quote(output), " is a folder. Give a file's path.");
    ASSIGN_OR_RETURN(job.set, FindArtifacts(artifacts, options.prefix));
    ASSIGN_OR_RETURN(job.eval_file, ModelFile::Open(job.set.eval_model));
    MendOnnxblockModel(job.eval_file->mutable_proto());
    RETURN_IF_ERROR(LoadWeights(job));
    ASSIGN_OR_RETURN(settled.model, KeepOriginalIfReplaced(job, output));
    return Export(job, output);
  }));
  return std::move(job.report);
}

}  // namespace onnxgrad
