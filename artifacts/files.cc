#include "artifacts/files.h"

#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "artifacts/checkpoint.h"
#include "artifacts/custom_optimizer.h"
#include "artifacts/manifest.h"

namespace onnxgrad {
namespace {

constexpr char kWeightsFile[] = "frozen_weights.data";
constexpr char kOrtCheckpoint[] = "checkpoint";
constexpr char kOrtCheckpointData[] = "checkpoint.data";
constexpr char kNominalCheckpoint[] = "nominal_checkpoint";
constexpr char kSafetensors[] = "checkpoint.safetensors";

// On phones and in browsers, ONNX Runtime's training API loads a model from one buffer. So `ort`
// models hold their weights, until they come near protobuf's limit.
uint64_t InlineLimit(ArtifactModels& models, Target target) {
  constexpr uint64_t kSmall = 1024;
  constexpr uint64_t kMostInOneFile = uint64_t{1800} << 20U;
  if (target == Target::kStandard) return kSmall;
  for (const Model* model : models.all()) {
    uint64_t total = 0;
    for (const Value weight : Initializers(*model)) total += weight.def()->tensor->data.size();
    if (total > kMostInOneFile) return kSmall;
  }
  return std::numeric_limits<uint64_t>::max();
}

// The model's data files that lie within the output folder, by their places there. ONNX's checker
// refuses a file that has a second hard link.
std::map<std::filesystem::path, std::string> DataInFolder(const ModelFile& source,
                                                          const std::filesystem::path& folder) {
  std::map<std::filesystem::path, std::string> found;
  std::error_code error;
  const std::filesystem::path root = std::filesystem::canonical(folder, error);
  if (error) return found;
  for (const std::filesystem::path& file : source.data_paths()) {
    const std::filesystem::path relative = file.lexically_relative(root);
    if (!relative.empty() && *relative.begin() != ".." &&
        std::filesystem::hard_link_count(file, error) == 1) {
      found[file] = relative.generic_string();
    }
  }
  return found;
}

// The main file comes first.
absl::StatusOr<std::vector<OutputFile>> CheckpointFiles(const Parameters& parameters,
                                                        const Options& options) {
  absl::flat_hash_set<const ValueDef*> trainable;
  for (const Value weight : parameters.trainable) trainable.insert(weight.def());
  Checkpoint checkpoint;
  for (const Value value : parameters.stored) {
    checkpoint.tensors.push_back(
        {value.def()->name, value.def()->tensor, trainable.contains(value.def())});
    if (options.nominal_checkpoint && value.dtype() != DType::kFloat32) {
      return Refusal(
          "--nominal-checkpoint: the runtime fills it from one float32 buffer, which cannot hold ",
          Describe(value), ". Take that tensor out of --frozen.");
    }
  }
  std::vector<OutputFile> files;
  if (options.target == Target::kStandard) {
    ASSIGN_OR_RETURN(Pieces content, WriteSafetensors(checkpoint));
    files.push_back({options.prefix + kSafetensors, std::move(content)});
    return files;
  }
  ASSIGN_OR_RETURN(OrtCheckpointFiles full, WriteOrtCheckpoint(checkpoint));
  files.push_back({options.prefix + kOrtCheckpoint, std::move(full.main)});
  if (full.data) files.push_back({options.prefix + kOrtCheckpointData, *std::move(full.data)});
  if (options.nominal_checkpoint) {
    checkpoint.nominal = true;
    ASSIGN_OR_RETURN(OrtCheckpointFiles nominal, WriteOrtCheckpoint(checkpoint));
    files.push_back({options.prefix + kNominalCheckpoint, std::move(nominal.main)});
  }
  return files;
}

}  // namespace

absl::StatusOr<std::vector<OutputFile>> MakeFiles(ArtifactModels& models,
                                                  const Parameters& parameters,
                                                  const ModelFile& source,
                                                  const SaveOptions& save_options,
                                                  const OptimizerSettings& optimizer,
                                                  const Options& options, Report& report) {
  std::vector<OutputFile> files;
  std::vector<ManifestModel> described;
  SharedWeights weights(options.prefix + kWeightsFile, InlineLimit(models, options.target));
  const auto in_place = DataInFolder(source, options.output_directory);
  for (const auto& [file, location] : in_place) weights.LeaveInPlace(file, location);
  for (const Model* model : models.all()) {
    ASSIGN_OR_RETURN(SavedModel saved, SaveModel(*model, save_options, weights));
    files.push_back({Text(options.prefix, model->name, "_model.onnx"), std::move(saved.content)});
    described.push_back({model, files.back().name, saved.ir_version});
  }
  CustomOptimizer custom;
  if (options.custom_optimizer) {
    ASSIGN_OR_RETURN(custom, BuildCustomOptimizer(options, report));
    files.push_back({options.prefix + "optimizer_model.onnx", custom.saved.content});
    described.push_back({&custom.signature, files.back().name, custom.saved.ir_version});
  }
  if (weights.content().size() > 0) files.push_back({weights.file_name(), weights.content()});
  const size_t returned = options.return_models ? files.size() : 0;
  ASSIGN_OR_RETURN(const std::vector<OutputFile> checkpoints, CheckpointFiles(parameters, options));
  files.insert(files.end(), checkpoints.begin(), checkpoints.end());
  for (const OutputFile& file : files) report.files.push_back({file.name, file.content.size()});
  for (size_t i = 0; i < returned; ++i) {
    ASSIGN_OR_RETURN(report.files[i].content, files[i].content.Read());
  }

  for (const std::filesystem::path& file : weights.referenced()) {
    ASSIGN_OR_RETURN(const Bytes data, Bytes::OfFile(file));
    report.referenced_files.push_back({in_place.at(file), data.size()});
  }
  OutputFile& manifest = files.emplace_back(OutputFile{options.prefix + "manifest.json", {}});
  manifest.content.Append(FormatManifest(report, options, optimizer, described,
                                         models.forward_outputs, checkpoints.front().name));
  report.files.push_back({manifest.name, manifest.content.size()});
  return files;
}

absl::Status CheckManifestIsOurs(const Options& options) {
  const std::filesystem::path path = options.output_directory / (options.prefix + "manifest.json");
  const absl::StatusOr<Bytes> file = Bytes::OfFile(path);
  if (!file.ok() || !IsForeignManifest(file->Read().value_or(""))) return absl::OkStatus();
  return Refusal(Quote(path),
                 " was not written by onnxgrad, and would be replaced. Choose another output "
                 "folder, or a --prefix.");
}

void WarnOfStaleFiles(const Options& options, Report& report) {
  std::vector<std::string> stale;
  for (const char* optional :
       {"optimizer_model.onnx", "step_model.onnx", kWeightsFile, kOrtCheckpoint, kOrtCheckpointData,
        kNominalCheckpoint, kSafetensors}) {
    const std::string name = options.prefix + optional;
    std::error_code error;
    if (std::ranges::count(report.files, name, &Report::File::name) == 0 &&
        std::ranges::count(report.referenced_files, name, &Report::File::name) == 0 &&
        std::filesystem::is_regular_file(options.output_directory / name, error)) {
      stale.push_back(name);
    }
  }
  if (stale.empty()) return;
  report.warnings.push_back(
      Text("the folder also holds ", QuoteAll(stale),
           " of an earlier set, which the new one "
           "does not use. The manifest lists the files that belong together."));
}

}  // namespace onnxgrad
