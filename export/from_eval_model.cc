#include "export/from_eval_model.h"

#include <algorithm>

#include "checkpoint/roles.h"
#include "export/trained_weights.h"
#include "ir/rewrite.h"
#include "ir/schema.h"
#include "onnx_io/import.h"
#include "onnx_io/lower.h"
#include "onnxgrad/runtime.h"
#include "passes/simplify.h"
#include "targets/layout.h"
#include "targets/packed_products.h"
#include "targets/runtimes/faults.h"

namespace onnxgrad {
namespace {

absl::StatusOr<Ports> Outputs(const ExportJob& job, const ImportedModel& eval) {
  std::vector<PortInfo> wanted;
  for (const std::string& name : job.options.output_names) wanted.push_back({name});
  if (wanted.empty() && job.set.manifest) wanted = job.set.manifest->forward_outputs;
  if (wanted.empty()) {
    return BadOption("without a manifest, the original outputs are not known. Name them with ",
                     "`--output-name`.");
  }
  Ports outputs;
  for (const PortInfo& output : wanted) {
    const std::string& name = output.name;
    const auto found = eval.values.find(name);
    if (found == eval.values.end() || !found->second) {
      return UnknownName(job.eval_file->label(), " has no tensor ", Quote(name), ".",
                         DidYouMean(name, eval.names()));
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

Values WithWeights(ExportJob& job, Arena& arena, const ImportedModel& eval, const Values& roots) {
  Rewriter rewriter(arena);
  const ValueSet needed = NeededValues(roots);
  bool is_trained = false;
  for (const Port& port : eval.inputs) {
    if (!job.weights.contains(port.name)) continue;
    rewriter.Substitute(port.value, arena.NewWeight(job.weights.at(port.name), port.name));
    is_trained |= job.trained.contains(port.name) && needed.contains(port.value.def());
  }
  if (!job.trained.empty() && !is_trained) job.report.warnings.emplace_back(kNothingTrainedWarning);
  return rewriter.Run(roots);
}

Ports Inputs(const ExportJob& job, const ImportedModel& eval, const Values& roots) {
  ValueSet needed = NeededValues(roots);
  for (const PortInfo& input : EvalInputs(job)) {
    const auto original = eval.values.find(input.name);
    if (input.role == Role::kInput && job.options.output_names.empty() &&
        original != eval.values.end())
      needed.insert(original->second.def());
  }
  Ports inputs = eval.inputs;
  std::erase_if(inputs, [&](const Port& port) { return !needed.contains(port.value.def()); });
  return inputs;
}

absl::StatusOr<std::vector<OutputFile>> FilesOf(const ExportJob& job, const Model& model, int opset,
                                                const std::string& name) {
  SharedWeights weights(job.options.external_data || NeedsDataFile(model) ? name + ".data" : "");
  SaveOptions save_options{opset, job.eval_file->metadata()};
  for (const char* key : {kPackedProductsKey, kRolesKey, kOriginKey, kForwardOutputsKey, kSetKey})
    save_options.metadata.erase(key);
  ASSIGN_OR_RETURN(SavedModel saved, SaveModel(model, save_options, weights));
  std::vector<OutputFile> files;
  if (weights.content().size() > 0) files.push_back({weights.file_name(), weights.content()});
  files.push_back({name, std::move(saved.content)});
  return files;
}

}  // namespace

absl::StatusOr<std::vector<OutputFile>> CutEvalModel(ExportJob& job, const std::string& name) {
  Arena arena;
  ASSIGN_OR_RETURN(const ImportedModel eval, ImportModel(arena, job.eval_file, {}));
  Model model{.name = "inference"};
  ASSIGN_OR_RETURN(model.outputs, Outputs(job, eval));
  Values roots = WithWeights(job, arena, eval, model.roots());
  const int opset = std::max(eval.opset, kOldestOutputOpset);
  roots = Lower(arena, roots, LoweringFor(kStockOnnxRuntime, opset));
  if (const Metadata metadata = job.eval_file->metadata(); metadata.contains(kPackedProductsKey))
    roots = RestorePackedProducts(arena, roots, metadata.at(kPackedProductsKey));
  RETURN_IF_ERROR(arena.faults().status());
  model.SetRoots(Simplify(arena, roots, eval.constants));
  model.inputs = Inputs(job, eval, model.roots());

  for (const Port& port : model.inputs) job.report.inputs.push_back({port.name, port.type});
  for (const Port& port : model.outputs) job.report.outputs.push_back({port.name, port.type});
  return FilesOf(job, model, opset, name);
}

absl::StatusOr<std::set<std::string>> InputsOfForwardPass(const ExportJob& job) {
  std::set<std::string> names;
  if (job.eval_model != nullptr) {
    std::vector<std::string> outputs;
    for (const PortInfo& output : job.set.manifest.value().forward_outputs)
      outputs.push_back(output.name);
    const Model prediction = PredictionModel(*job.eval_model, outputs);
    for (const Port& port : prediction.inputs) names.insert(port.name);
    return names;
  }
  Arena arena;
  ASSIGN_OR_RETURN(const ImportedModel eval, ImportModel(arena, job.eval_file, {}));
  ASSIGN_OR_RETURN(const Ports outputs, Outputs(job, eval));
  const ValueSet needed = NeededValues(ValuesOf(outputs));
  for (const Port& port : eval.inputs) {
    if (needed.contains(port.value.def())) names.insert(port.name);
  }
  return names;
}

}  // namespace onnxgrad
