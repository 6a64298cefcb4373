// The one way from a forward model to its artifacts. `Pipeline::Run` is the overview.

#include <algorithm>

#include "absl/strings/match.h"
#include "artifacts/adapters.h"
#include "artifacts/files.h"
#include "artifacts/finish.h"
#include "artifacts/objective.h"
#include "artifacts/options.h"
#include "artifacts/packed_products.h"
#include "artifacts/running_statistics.h"
#include "artifacts/validate.h"
#include "autograd/differentiate.h"
#include "autograd/function_rules.h"
#include "ir/schema.h"
#include "onnxgrad/artifacts.h"
#include "passes/eval_mode.h"
#include "passes/recognize.h"
#include "passes/repeatable_randomness.h"
#include "passes/stop_gradient.h"

namespace onnxgrad {
namespace {

std::vector<Report::Entry> Entries(const Values& values) {
  std::vector<Report::Entry> entries;
  for (const Value value : values) entries.push_back({value.def()->name, value.type()});
  return entries;
}

std::vector<Report::Entry> Entries(const Ports& ports) {
  std::vector<Report::Entry> entries;
  for (const Port& port : ports) entries.push_back({port.name, port.type});
  return entries;
}

class Pipeline {
 public:
  Pipeline(ModelFile::Ptr file, const Options& options)
      : options_(options), optimizer_(SettingsFrom(options)), files_{std::move(file)} {}

  absl::StatusOr<Report> Run() {
    RETURN_IF_ERROR(Enter("reading the model"));
    RETURN_IF_ERROR(LoadCustomRules());
    const Rules rules(custom_rules_);
    ASSIGN_OR_RETURN(model_, ImportModel(arena_, files_.front(), ImportSettings()));
    ExportRecord record = ReadExportRecord(model_, files_.front()->proto());
    ASSIGN_OR_RETURN(const auto adapters, AdaptModel(arena_, model_, record, options_));
    ASSIGN_OR_RETURN(const Model forward, AddLoss());

    RETURN_IF_ERROR(Enter("choosing parameters"));
    TrainingGraphs graphs{.training = {"training", forward.inputs, forward.outputs},
                          .evaluation = forward};
    graphs.evaluation.name = "eval";
    ASSIGN_OR_RETURN(Values roots, StopGradients(arena_, graphs.training.roots(), model_,
                                                 options_.stop_gradient));
    ASSIGN_OR_RETURN(graphs.parameters,
                     ChooseParameters(arena_, rules, model_, record, adapters, forward, options_,
                                      roots, report_.warnings));
    RETURN_IF_ERROR(CheckRulesExist(rules, roots[0], graphs.parameters.differentiated()));
    graphs.evaluation.SetRoots(
        ToEvalMode(arena_, forward.roots(), options_.target == Target::kOrt));

    RETURN_IF_ERROR(Enter("differentiating"));
    RETURN_IF_ERROR(AddBackwardPass(rules, std::move(roots), graphs));

    RETURN_IF_ERROR(Enter("lowering"));
    ASSIGN_OR_RETURN(ArtifactModels models, LayOut(graphs));
    models.forward_outputs = model_.outputs;
    RETURN_IF_ERROR(FinishAll(models));
    RETURN_IF_ERROR(Validate(models, graphs.parameters));

    RETURN_IF_ERROR(Enter("saving"));
    Summarize(graphs);
    AddOriginalNames(model_, record, report_);
    RETURN_IF_ERROR(Write(models, graphs.parameters));
    for (std::string& warning : report_.warnings) warning = Printable(warning);
    return report_;
  }

 private:
  absl::Status Enter(const char* stage) {
    RETURN_IF_ERROR(arena_.faults().status());
    if (!options_.on_progress || options_.on_progress({.stage = stage})) return absl::OkStatus();
    return absl::CancelledError("interrupted; nothing was written");
  }

  absl::Status LoadCustomRules() {
    for (const std::filesystem::path& path : options_.custom_grads) {
      ASSIGN_OR_RETURN(files_.emplace_back(), ModelFile::OpenBinaryOrText(path));
      RETURN_IF_ERROR(AddFunctionRules(files_.back(), custom_rules_));
    }
    for (const auto& [key, rule] : options_.gradients.rules())
      custom_rules_.Add(key.first, key.second, rule);
    return absl::OkStatus();
  }

  ImportOptions ImportSettings() const {
    const auto has_rule = [this](const std::string& domain, const std::string& name) {
      const auto found = custom_rules_.rules().find({domain, name});
      return found != custom_rules_.rules().end() && found->second;
    };
    return {.dims = options_.dims, .keeps_call = has_rule};
  }

  std::optional<Shape> ShapeBeforePinning(const std::string& name) const {
    const size_t output =
        std::ranges::find(model_.outputs, name, &Port::name) - model_.outputs.begin();
    if (output < model_.outputs.size()) {
      const std::optional<Shape>& declared = model_.declared_outputs[output].shape;
      if (declared && std::ssize(*declared) == model_.outputs[output].value.rank()) return declared;
    }
    if (options_.dims.empty()) return model_.values.at(name).type().shape;
    Arena scratch;
    const absl::StatusOr<ImportedModel> unpinned = ImportModel(scratch, files_.front(), {});
    return (unpinned.ok() ? *unpinned : model_).values.at(name).type().shape;
  }

  // A label such as "past + 1" is not taken for arithmetic, so pinning `past` leaves it open.
  void WarnOfUnpinnedLabels(const std::string& pinned) {
    for (const Port& port : model_.inputs) {
      for (const Dim& dim : port.value.type().shape.value_or(Shape())) {
        const std::string label = dim.ToString();
        if (!model_.dim_names.contains(label) || label.find_first_of("+-*/") == std::string::npos ||
            !absl::StrContains(label, pinned))
          continue;
        std::string warning =
            Text("the dim ", Quote(label), " stays symbolic. To pin it, add --dim ",
                 Quote(label + "=SIZE"), ".");
        if (std::ranges::count(report_.warnings, warning) == 0)
          report_.warnings.push_back(std::move(warning));
      }
    }
  }

  absl::StatusOr<Model> AddLoss() {
    LossModel loss_model{.import_options = ImportSettings()};
    if (!options_.loss_model.empty()) {
      ASSIGN_OR_RETURN(loss_model.file, ModelFile::OpenBinaryOrText(options_.loss_model));
      files_.push_back(loss_model.file);
    }
    const auto unpinned = [this](const std::string& name) { return ShapeBeforePinning(name); };
    ASSIGN_OR_RETURN(Objective objective,
                     AttachLoss(arena_, model_, loss_model, unpinned, options_, report_.warnings));
    report_.class_axis = objective.class_axis;

    const std::vector<std::string> known(model_.dim_names.begin(), model_.dim_names.end());
    for (const auto& [name, size] : options_.dims) {
      WarnOfUnpinnedLabels(name);
      if (model_.dim_names.contains(name)) continue;
      arena_.faults().Add(
          UnknownName("--dim: no input has a dimension ", Quote(name), ".", DidYouMean(name, known),
                      known.empty() ? " None has a name."
                                    : Text(" The inputs have ", QuoteAll(known, 12), ".")));
    }
    return std::move(objective.model);
  }

  absl::Status AddBackwardPass(const Rules& rules, Values roots, TrainingGraphs& graphs) {
    const auto has_custom_rule = [&rules](const std::string& op_type) {
      const Rule* rule = rules.Find("", op_type);
      return rule != nullptr && rule->is_custom;
    };
    roots = RecognizeComposites(arena_, roots, {has_custom_rule, uses_kernels()});
    roots = MakeRandomnessRepeatable(arena_, roots);
    if (options_.target == Target::kStandard) {
      roots = AppendUpdatedStatistics(arena_, roots, graphs.parameters.statistics);
      graphs.updated_statistics.assign(roots.begin() + std::ssize(graphs.training.outputs),
                                       roots.end());
    }
    RETURN_IF_ERROR(arena_.faults().status());
    graphs.training.SetRoots(roots);
    ASSIGN_OR_RETURN(graphs.gradients,
                     Differentiate(arena_, rules, roots[0], graphs.parameters.differentiated()));
    return absl::OkStatus();
  }

  absl::StatusOr<ArtifactModels> LayOut(const TrainingGraphs& graphs) {
    const bool is_ort = options_.target == Target::kOrt;
    report_.opset = options_.opset.value_or(
        std::clamp(model_.opset, kOldestOutputOpset, is_ort ? kNewestOrtOpset : NewestOpset()));
    if (graphs.parameters.trainable.empty() && optimizer_.type != OptimizerType::kNone) {
      report_.warnings.emplace_back("only inputs have gradients, so there is no optimizer model.");
      optimizer_.type = OptimizerType::kNone;
    }
    if (is_ort) return LayOutForOrt(arena_, graphs, optimizer_);
    ArtifactModels models = LayOutForStandard(arena_, graphs, optimizer_);
    if (!options_.step_model) return models;
    if (!models.optimizer)
      return Refusal("--step-model needs a parameter to update, but only inputs have gradients.");
    models.step = StepModel(arena_, models.training, graphs.parameters.trainable, optimizer_);
    return models;
  }

  bool uses_kernels() const { return options_.target == Target::kOrt && !options_.no_fuse; }

  absl::Status FinishAll(ArtifactModels& models) {
    const bool is_ort = options_.target == Target::kOrt;
    const LowerOptions lowering = {
        .opset = report_.opset, .for_training_runtime = is_ort, .keeps_kernels = uses_kernels()};
    for (Model* model : models.all()) {
      Finish(arena_, lowering, model_.constants, *model);
      RETURN_IF_ERROR(Enter("simplifying"));
      if (!is_ort) WarnOfUnknownOperators(*model, report_.warnings);
    }
    AddRecomputation(arena_, options_.recompute, models.training);
    if (models.step) AddRecomputation(arena_, options_.recompute, *models.step);
    if (!is_ort) {
      for (Model* model : models.all()) SuitCompilers(arena_, report_.opset, *model);
    }
    report_.step_memory = EstimateStepMemory(models.training, optimizer_);
    return arena_.faults().status();
  }

  void Summarize(const TrainingGraphs& graphs) {
    const Parameters& parameters = graphs.parameters;
    report_.target = options_.target;
    report_.dry_run = options_.dry_run;
    report_.inputs = Entries(graphs.training.inputs);
    report_.outputs = Entries(graphs.training.outputs);
    report_.loss = options_.loss_model.empty() ? NameOf(LossNames(), options_.loss) : "file";
    report_.optimizer = NameOf(OptimizerNames(), optimizer_.type);
    if (options_.custom_loss) report_.loss = "custom";
    if (options_.custom_optimizer) report_.optimizer = "custom";
    report_.trainable = Entries(parameters.trainable);
    report_.input_gradients = Entries(parameters.inputs);
    report_.frozen = Entries(parameters.frozen);
    report_.statistics = Entries(parameters.statistics);
    for (const auto& [value, reason] : parameters.constants)
      report_.constants.push_back({value.def()->name, value.type(), reason});
  }

  absl::Status Write(ArtifactModels& models, const Parameters& parameters) {
    SaveOptions save_options{.opset = report_.opset};
    for (const auto& entry : files_.front()->proto().metadata_props())
      save_options.metadata.emplace(entry.key(), entry.value());
    if (std::string packed = DescribePackedProducts(ValuesOf(model_.outputs)); !packed.empty()) {
      save_options.metadata[kPackedProductsKey] = std::move(packed);
    }
    ASSIGN_OR_RETURN(const std::vector<OutputFile> files,
                     MakeFiles(models, parameters, *files_.front(), save_options, optimizer_,
                               options_, report_));
    std::vector<std::filesystem::path> inputs;
    for (const ModelFile::Ptr& file : files_)
      std::ranges::copy(file->paths(), std::back_inserter(inputs));
    RETURN_IF_ERROR(CheckOutputFolder(options_.output_directory, files, inputs));
    RETURN_IF_ERROR(CheckManifestIsOurs(options_));
    if (options_.dry_run) return absl::OkStatus();
    WarnOfStaleFiles(options_, report_);
    return WriteOutputFolder(options_.output_directory, files, options_.on_progress,
                             Sync::kIfReplacing);
  }

  const Options& options_;
  OptimizerSettings optimizer_;
  std::vector<ModelFile::Ptr> files_;  // All that are read, the model first.
  GradientRegistry custom_rules_;
  Arena arena_;
  ImportedModel model_;
  Report report_;
};

absl::StatusOr<Report> Generate(const std::function<absl::StatusOr<ModelFile::Ptr>()>& open,
                                const Options& options) {
  Report report;
  RETURN_IF_ERROR(Guarded([&]() -> absl::Status {
    RETURN_IF_ERROR(CheckOptions(options));
    ASSIGN_OR_RETURN(ModelFile::Ptr file, open());
    ASSIGN_OR_RETURN(report, Pipeline(std::move(file), options).Run());
    return absl::OkStatus();
  }));
  return report;
}

}  // namespace

absl::StatusOr<Report> GenerateArtifacts(const std::filesystem::path& model,
                                         const Options& options) {
  return Generate([&] { return ModelFile::Open(model); }, options);
}

absl::StatusOr<Report> GenerateArtifactsFromBytes(std::string model, const Options& options,
                                                  const std::filesystem::path& origin) {
  return Generate([&] { return ModelFile::FromBytes(std::move(model), origin); }, options);
}

}  // namespace onnxgrad
