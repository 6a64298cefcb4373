// The eval model, cut off at the wanted outputs, with the checkpoint's tensors as its weights.

#include "onnxgrad/export.h"

#include <algorithm>

#include "base/dim.h"
#include "base/output_folder.h"
#include "checkpoint/artifact_set.h"
#include "checkpoint/checkpoint_file.h"
#include "checkpoint/origin.h"
#include "checkpoint/roles.h"
#include "ir/rewrite.h"
#include "ir/schema.h"
#include "onnx_io/import.h"
#include "onnx_io/lower.h"
#include "parameters/adapters/merge.h"
#include "passes/simplify.h"
#include "targets/layout.h"
#include "targets/packed_products.h"
#include "targets/runtimes/faults.h"

namespace onnxgrad {
namespace {

namespace fs = std::filesystem;

class ModelExport {
 public:
  ModelExport(ArtifactSet set, const ExportOptions& options)
      : set_(std::move(set)), options_(options) {}

  absl::StatusOr<ExportReport> Run(const fs::path& output) {
    ASSIGN_OR_RETURN(file_, ModelFile::Open(set_.eval_model));
    ASSIGN_OR_RETURN(eval_, ImportModel(arena_, file_, {}));
    if (std::ranges::count(eval_.inputs, kOrtResetFlag, &Port::name) > 0) {
      return Refusal(file_->label(), " is a training model. Give the eval model, or the folder.");
    }
    ASSIGN_OR_RETURN(const Checkpoint checkpoint, Weights());
    Model model{.name = "inference"};
    ASSIGN_OR_RETURN(model.outputs, Outputs());
    ASSIGN_OR_RETURN(Values roots, WithWeights(model.roots(), checkpoint));
    if (!options_.keep_adapters) roots = MergeAdapters(arena_, roots);
    const int opset = std::max(eval_.opset, kOldestOutputOpset);
    roots = Lower(arena_, roots, LoweringFor(kStockOnnxRuntime, opset));
    if (const Metadata metadata = file_->metadata(); metadata.contains(kPackedProductsKey)) {
      roots = RestorePackedProducts(arena_, roots, metadata.at(kPackedProductsKey));
    }
    RETURN_IF_ERROR(arena_.faults().status());
    model.SetRoots(Simplify(arena_, roots, eval_.constants));
    model.inputs = Inputs(model.roots());

    for (const Port& port : model.inputs) report_.inputs.push_back({port.name, port.type});
    for (const Port& port : model.outputs) report_.outputs.push_back({port.name, port.type});
    RETURN_IF_ERROR(Write(model, opset, output));
    return report_;
  }

 private:
  absl::StatusOr<Checkpoint> Weights() {
    if (options_.state != nullptr) return ViewOf(*options_.state);
    report_.checkpoint = options_.checkpoint.empty() ? set_.checkpoint : options_.checkpoint;
    if (report_.checkpoint.empty()) return BadOption("name the weights with --checkpoint.");
    ASSIGN_OR_RETURN(CheckpointFile file, OpenCheckpoint(report_.checkpoint));
    set_.files.push_back(report_.checkpoint);
    set_.files.emplace_back(report_.checkpoint.string() + ".data");
    return std::move(file.content);
  }

  absl::StatusOr<Ports> Outputs() const {
    std::vector<PortInfo> wanted;
    for (const std::string& name : options_.output_names) wanted.push_back({name});
    if (wanted.empty() && set_.manifest) wanted = set_.manifest->forward_outputs;
    if (wanted.empty()) {
      return BadOption("without a manifest, the original outputs are not known. Name them with ",
                       "--output-name.");
    }
    Ports outputs;
    for (const PortInfo& output : wanted) {
      const std::string& name = output.name;
      const auto found = eval_.values.find(name);
      if (found == eval_.values.end() || !found->second) {
        return UnknownName(file_->label(), " has no tensor ", Quote(name), ".",
                           DidYouMean(name, eval_.names()));
      }
      if (std::ranges::count(outputs, name, &Port::name) > 0) continue;
      std::optional<Shape>& shape =
          outputs.emplace_back(MakePort(name, found->second, Role::kOutput)).type.shape;
      if (!shape) shape = output.type.shape;
      const Shape declared = output.type.shape.value_or(Shape());
      for (size_t axis = 0; shape && axis < std::min(shape->size(), declared.size()); ++axis) {
        if (!declared[axis].is_unknown() && !declared[axis].constant())
          (*shape)[axis] = declared[axis];
      }
    }
    return outputs;
  }

  absl::StatusOr<Values> WithWeights(const Values& roots, const Checkpoint& checkpoint) {
    if (checkpoint.nominal) {
      return Refusal("the checkpoint is nominal, so it holds no weights. Give a full one.");
    }
    const auto misfit = [this](const auto&... parts) {
      return Refusal("the checkpoint does not fit ", file_->label(), ": ", parts...,
                     ". Give one that was trained with these artifacts.");
    };
    if (const auto fault = CheckTensors(checkpoint, IsNumeric)) return misfit(*fault);
    absl::flat_hash_map<std::string, Value> unfilled;
    for (const Port& port : eval_.inputs) unfilled[port.name] = port.value;
    Rewriter rewriter(arena_);
    std::set<std::string> used;
    ValueSet trained;
    for (const StoredTensor& stored : checkpoint.tensors) {
      const auto input = unfilled.extract(stored.name);
      if (input.empty() && !stored.trainable) continue;
      if (input.empty()) return misfit("that has no parameter ", Quote(stored.name));
      const Type type = TypeOf(*stored.tensor);
      if (type.dtype != input.mapped().dtype() ||
          ShapesDiffer(type.shape, input.mapped().type().shape)) {
        return misfit("it has ", type, " for ", Describe(input.mapped()));
      }
      rewriter.Substitute(input.mapped(), arena_.NewWeight(stored.tensor, stored.name));
      used.insert(stored.name);
      if (stored.trainable) trained.insert(input.mapped().def());
    }
    for (const PortInfo& input : EvalInputs()) {
      if (!input.of.empty() && unfilled.contains(input.name))
        return misfit("it lacks ", Quote(input.name));
    }
    ASSIGN_OR_RETURN(report_.warnings,
                     CheckOrigin(checkpoint, file_->metadata()[kOriginKey], used));
    const auto is_trained = [&](const ValueDef* value) { return trained.contains(value); };
    if (!trained.empty() && std::ranges::none_of(Needed(roots), is_trained)) {
      report_.warnings.push_back(
          Text("no parameter that trains reaches an output, so the export computes what the "
               "original did. Name a tensor that depends on them with --output-name."));
    }
    return rewriter.Run(roots);
  }

  // With their roles, as far as the manifest or the model records them.
  std::vector<PortInfo> EvalInputs() const {
    if (set_.manifest) return set_.manifest->models.at("eval").inputs;
    Signature signature{InfoOf(eval_.inputs)};
    return ReadRoles(file_->metadata()[kRolesKey], signature).ok() ? signature.inputs
                                                                   : std::vector<PortInfo>();
  }

  static ValueSet Needed(const Values& roots) {
    ValueSet needed = SetOf(roots);
    for (const Node* node : TopologicalOrder(roots, nullptr))
      needed.merge(SetOf(Dependencies(*node)));
    return needed;
  }

  Ports Inputs(const Values& roots) const {
    ValueSet needed = Needed(roots);
    for (const PortInfo& input : EvalInputs()) {
      const auto original = eval_.values.find(input.name);
      if (input.role == Role::kInput && options_.output_names.empty() &&
          original != eval_.values.end())
        needed.insert(original->second.def());
    }
    Ports inputs = eval_.inputs;
    std::erase_if(inputs, [&](const Port& port) { return !needed.contains(port.value.def()); });
    return inputs;
  }

  absl::Status Write(const Model& model, int opset, fs::path output) {
    // A data file must lie beside the path by which the model is opened, so then a link is
    // replaced.
    const bool has_data_file = options_.external_data || NeedsDataFile(model);
    if (!has_data_file) output = FollowLinks(output);
    const std::string name = output.filename();
    SharedWeights weights(has_data_file ? name + ".data" : "");
    SaveOptions save_options{opset, file_->metadata()};
    for (const char* key : {kPackedProductsKey, kRolesKey, kOriginKey})
      save_options.metadata.erase(key);
    ASSIGN_OR_RETURN(SavedModel saved, SaveModel(model, save_options, weights));

    std::vector<OutputFile> files;
    if (weights.content().size() > 0) files.push_back({weights.file_name(), weights.content()});
    files.push_back({name, std::move(saved.content)});
    for (const OutputFile& file : files) report_.files.push_back({file.name, file.content.size()});
    std::ranges::copy(file_->paths(), std::back_inserter(set_.files));
    RETURN_IF_ERROR(CheckOutputFolder(output.parent_path(), files, set_.files));
    return WriteOutputFolder(output.parent_path(), files, options_.on_progress);
  }

  ArtifactSet set_;
  const ExportOptions& options_;
  Arena arena_;
  ModelFile::Ptr file_;
  ImportedModel eval_;
  ExportReport report_;
};

}  // namespace

absl::StatusOr<ExportReport> ExportModel(const fs::path& artifacts, const fs::path& output,
                                         const ExportOptions& options) {
  ExportReport report;
  RETURN_IF_ERROR(Guarded([&]() -> absl::Status {
    if (!output.has_filename())
      return BadOption(Quote(output), " is a folder. Give a file's path.");
    ASSIGN_OR_RETURN(ArtifactSet set, FindArtifacts(artifacts, options.prefix));
    ASSIGN_OR_RETURN(report, ModelExport(std::move(set), options).Run(output));
    return absl::OkStatus();
  }));
  return report;
}

}  // namespace onnxgrad
