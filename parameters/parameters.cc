#include "parameters/parameters.h"

#include <algorithm>
#include <map>

#include "autograd/activity.h"
#include "autograd/differentiate.h"
#include "base/dtype.h"
#include "checkpoint/checkpoint.h"
#include "ir/rewrite.h"
#include "parameters/constant_weights.h"
#include "parameters/export_losses.h"
#include "parameters/selection.h"
#include "parameters/ties.h"
#include "parameters/weight_products.h"
#include "passes/running_statistics.h"

namespace onnxgrad {
namespace {

// In the metadata of the initializers of Python's blocks.Linear.
constexpr char kNewLayerKey[] = "onnxgrad.new_layer";

bool ChoosesByDefault(const Options& options) {
  return !options.requires_grad && options.lora.empty() && !options.new_head;
}

class Chooser {
 public:
  Chooser(const Rules& rules, const ImportedModel& model, const ExportRecord& record,
          const Model& forward, const Options& options, Leniency leniency,
          std::vector<std::string>& warnings)
      : rules_(rules),
        record_(record),
        forward_(forward),
        options_(options),
        leniency_(leniency),
        warnings_(warnings),
        non_parameters_(FindNonParameters(model, record, rules, forward.roots(), doubts_)) {
    // Where the options choose nothing but what is new, the layers that blocks added are new too.
    const bool adds_layers = !options.lora.empty() || options.new_head;
    for (const Initializer& weight : model.initializers) {
      tensors_.push_back(weight.value);
      if (!weight.is_fresh && !(adds_layers && weight.metadata.contains(kNewLayerKey))) continue;
      fresh_.insert(weight.value.def());
      non_parameters_.erase(weight.value.def());
      doubts_.erase(weight.value.def());
    }
    initializers_ = SetOf(tensors_);
    tensors_.insert(tensors_.end(), model.constants.begin(), model.constants.end());
  }

  // What is to train, if the loss depends on it.
  absl::StatusOr<Values> Candidates(const ImportedModel& model,
                                    const std::vector<Selection::Glob>& adapters,
                                    const Values& roots) {
    ASSIGN_OR_RETURN(const Values statistics, FindRunningStatistics(roots, warnings_));
    statistics_ = SetOf(statistics);
    Faults faults;
    ASSIGN_OR_RETURN(selections_, Select(model, record_, non_parameters_, options_, leniency_,
                                         faults, warnings_));
    std::ranges::copy(adapters, std::back_inserter(selections_.trainable.globs));
    named_ = SetOf(selections_.trainable.named);
    const ValueSet named_frozen = SetOf(selections_.frozen.named);
    for (const Value value : selections_.trainable.named)
      faults.Add(CheckTrainable(value, named_frozen));
    RETURN_IF_ERROR(faults.status());

    frozen_ = selections_.frozen.Matched();
    frozen_.insert(named_frozen.begin(), named_frozen.end());
    const ValueSet matched = selections_.trainable.Matched();
    Values candidates;
    for (const Values& group : {tensors_, ValuesOf(forward_.inputs)}) {
      std::ranges::copy_if(group, std::back_inserter(candidates), [&](Value value) {
        const bool is_wanted =
            ChoosesByDefault(options_) ? IsParameter(value) : matched.contains(value.def());
        if (fresh_.contains(value.def())) return !named_frozen.contains(value.def());
        return named_.contains(value.def()) || (is_wanted && !frozen_.contains(value.def()));
      });
    }
    return candidates;
  }

  // Of the copies of a tied weight that is to train, leaves one among the candidates, and tells
  // the rewriter how the others follow from that one.
  absl::Status Tie(const ImportedModel& model, Values& candidates, Rewriter& rewriter) {
    const auto is_adapter = [this](Value value) {
      return static_cast<bool>(record_.Of(value).adapted);
    };
    if (std::ranges::all_of(candidates, is_adapter)) return absl::OkStatus();
    for (const TiedWeights& tied : FindTiedWeights(model, record_))
      RETURN_IF_ERROR(TieCopies(tied, candidates, rewriter));
    return absl::OkStatus();
  }

  const Selections& selections() const { return selections_; }
  bool has_ties() const { return !ties_.empty(); }

  absl::StatusOr<Parameters> Finish(Value loss, const Values& candidates) {
    const Activity activity(rules_, {loss}, candidates);
    RETURN_IF_ERROR(CheckReached(activity, loss, candidates));
    Parameters chosen;
    ValueSet trainable;
    for (const Value value : candidates) {
      if (!activity.IsActive(value)) continue;
      if (value.def()->tensor == nullptr) chosen.inputs.push_back(value);
      trainable.insert(value.def());
    }
    for (const Value value : tensors_) {
      if (const auto tie = ties_.find(value.def()); tie != ties_.end()) {
        chosen.constants.emplace_back(value, Text("tied to ", tie->second.source));
        chosen.repairs.push_back(tie->second);
      } else if (trainable.contains(value.def())) {
        chosen.trainable.push_back(value);
        chosen.stored.push_back(value);
      } else if (statistics_.contains(value.def())) {
        chosen.statistics.push_back(value);
        chosen.stored.push_back(value);
      } else if (frozen_.contains(value.def()) || IsParameter(value)) {
        chosen.frozen.push_back(value);
        if (frozen_.contains(value.def()) && GoesIntoCheckpoint(value))
          chosen.stored.push_back(value);
      } else if (non_parameters_.contains(value.def())) {
        chosen.constants.emplace_back(value, non_parameters_.at(value.def()));
      }
    }
    WarnOfDoubts(chosen);
    AddNeededRepairs(chosen);
    return chosen;
  }

  const Values& tensors() const { return tensors_; }

 private:
  static bool IsNamedAsStored(const Selection& selection, Value weight) {
    return std::ranges::count(selection.patterns, weight.def()->name) > 0;
  }

  absl::Status TieCopies(const TiedWeights& tied, Values& candidates, Rewriter& rewriter) {
    const Values& copies = tied.copies;
    const ValueSet wanted = SetOf(candidates);
    const auto is_wanted = [&](Value copy) { return wanted.contains(copy.def()); };
    const auto is_named = [this](Value copy) { return named_.contains(copy.def()); };
    const auto is_frozen = [this](Value copy) { return frozen_.contains(copy.def()); };
    const auto is_named_frozen = [this](Value copy) {
      return std::ranges::count(selections_.frozen.named, copy.def(), &Value::def) > 0;
    };
    const bool has_name = std::ranges::any_of(copies, is_named);
    // Names in both lists ask for the copies to part.
    if (std::ranges::none_of(copies, is_wanted) ||
        (has_name && std::ranges::any_of(copies, is_named_frozen)))
      return absl::OkStatus();
    // The tensor that the user named keeps its place in the checkpoint.
    const Value source = has_name ? *std::ranges::find_if(copies, is_named) : copies[0];
    const bool stays_frozen = !has_name && std::ranges::any_of(copies, is_frozen);
    for (const Value copy : copies) {
      if (Identical(copy, source)) continue;
      const std::optional<WeightRepair> tie = TieTo(source, copy, record_);
      if (!tie) continue;
      if (!tied.is_certain && !IsNamedAsStored(selections_.trainable, source)) {
        return Refusal(record_.Label(source), " and ", record_.Label(copy),
                       " are equal, and the file does not tell whether they are one parameter. ",
                       record_.how_to_keep_batch_norm,
                       " Or train them as one: give `--requires-grad '*' ",
                       QuoteArgument(source.def()->name), "`.");
      }
      const auto is_copy = [&copy](Value value) { return Identical(value, copy); };
      const auto is_source = [&source](Value value) { return Identical(value, source); };
      if (stays_frozen) {
        std::erase_if(candidates, [&](Value value) { return is_copy(value) || is_source(value); });
        frozen_.insert({source.def(), copy.def()});
        continue;
      }
      if (std::ranges::none_of(candidates, is_source)) candidates.push_back(source);
      std::erase_if(candidates, is_copy);
      ties_[copy.def()] = *tie;
      rewriter.Substitute(copy, TiedValue(source, *tie));
      std::ranges::replace_if(selections_.trainable.named, is_copy, source);
      for (Selection::Glob& glob : selections_.trainable.globs)
        std::ranges::replace_if(glob.matches, is_copy, source);
    }
    return absl::OkStatus();
  }

  // The tuned model keeps the original's graph wherever the weights stay as they are.
  void AddNeededRepairs(Parameters& chosen) const {
    absl::flat_hash_set<std::string> changing;
    for (const WeightRepair& tie : chosen.repairs) changing.insert(tie.name);
    for (const Value value : chosen.stored) {
      const Value adapted = record_.Of(value).adapted;
      changing.insert((adapted ? adapted : value).def()->name);
    }
    std::ranges::copy_if(
        record_.repairs.made, std::back_inserter(chosen.repairs), [&](const WeightRepair& repair) {
          return repair.kind == WeightRepair::kShare || changing.contains(repair.name) ||
                 (repair.kind == WeightRepair::kSplit && changing.contains(repair.source));
        });
  }

  bool IsParameter(Value value) const {
    return initializers_.contains(value.def()) && IsFloat(value.dtype()) &&
           !non_parameters_.contains(value.def());
  }

  // Each tensor stands in the warning by name, since the user must decide for each.
  void WarnOfDoubts(const Parameters& chosen) {
    std::map<std::string, std::string> training;  // The names, by what makes them doubtful.
    std::map<std::string, std::string> fixed;
    for (const Value value : chosen.trainable) {
      if (doubts_.contains(value.def()) && !named_.contains(value.def()))
        training[doubts_.at(value.def())] += Text(" ", QuoteArgument(value.def()->name));
    }
    for (const auto& [value, reason] : chosen.constants) {
      if (doubts_.contains(value.def()) && ChoosesByDefault(options_))
        fixed[doubts_.at(value.def())] += Text(" ", QuoteArgument(value.def()->name));
    }
    for (const auto& [doubt, names] : training) {
      warnings_.push_back(Text("some tensors will train that may be constants (", doubt,
                               "). To keep them fixed, give `--frozen", names, "`."));
    }
    for (const auto& [doubt, names] : fixed) {
      warnings_.push_back(Text("some tensors will not train that may be parameters (", doubt,
                               "). To train them too, give `--requires-grad '*'", names, "`."));
    }
  }

  absl::Status CheckTrainable(Value value, const ValueSet& named_frozen) const {
    const auto refuse = [&](const char* why) {
      return Refusal("`--requires-grad`: ", Describe(value), why);
    };
    if (named_frozen.contains(value.def()))
      return refuse(" is also named by `--frozen`. Take it out of one list.");
    if (!IsFloat(value.dtype()) || !IsTensor(value.type()))
      return refuse(" cannot be trained, as it is no float tensor.");
    if (statistics_.contains(value.def())) {
      return refuse(
          " is a running statistic of a BatchNormalization, which updates it without a gradient. "
          "Leave it out.");
    }
    if (Producer(value) != nullptr) {
      return refuse(ProducerIf(value, "Identity") != nullptr
                        ? " is a copy of another tensor. Name that one."
                        : " is computed by a node. Only initializers, Constant nodes and inputs "
                          "can be trained.");
    }
    if (value.def()->tensor == nullptr && options_.target == Target::kOrt &&
        !leniency_.input_buffers) {
      return refuse(
          " is an input, and ONNX Runtime's training API has gradients only for parameters. Use "
          "`--target standard`.");
    }
    if (value.def()->baked)
      return refuse(" decides a shape or a branch of the model, so it must stay constant.");
    return absl::OkStatus();
  }

  absl::Status CheckReached(const Activity& activity, Value loss, const Values& candidates) const {
    const auto is_active = [&](Value value) { return activity.IsActive(value); };
    const char* causes =
        " No gradient passes integers, comparisons, rounding or `--stop-gradient`.";
    Faults faults;
    for (const Value value : selections_.trainable.named) {
      if (is_active(value)) continue;
      faults.Add(Refusal("`--requires-grad`: the loss does not depend differentiably on ",
                         Describe(value), ".", causes, " Leave it out, or check `--loss-input`."));
    }
    for (const Value value : candidates) {
      if (!fresh_.contains(value.def()) || named_.contains(value.def()) || is_active(value))
        continue;
      faults.Add(Refusal("the loss does not depend differentiably on the new ", Describe(value),
                         ".", causes, " Check `--loss-input`."));
    }
    for (const Selection::Glob& glob : selections_.trainable.globs) {
      const auto is_accounted_for = [&](Value value) {
        return is_active(value) || frozen_.contains(value.def());
      };
      if (std::ranges::any_of(glob.matches, is_accounted_for)) continue;
      faults.Add(Refusal(glob.option, ": the loss depends on no parameter that ",
                         Quote(glob.pattern), " matches, such as ", Describe(glob.matches[0]), ".",
                         causes, " Leave it out, or check `--loss-input`."));
    }
    if (!faults.empty() || std::ranges::any_of(candidates, is_active)) return faults.status();
    std::string message =
        Text("there is nothing to train: ", WhyNothingTrains(loss, candidates, causes));
    if (!leniency_.no_parameters || !candidates.empty()) return Refusal(message);
    warnings_.push_back(std::move(message));
    return absl::OkStatus();
  }

  std::string WhyNothingTrains(Value loss, const Values& candidates, const char* causes) const {
    if (options_.requires_grad && options_.requires_grad->empty())
      return "no tensor was chosen to get a gradient.";
    for (const Ports* outputs : {&forward_.kept, &forward_.outputs}) {
      if (outputs->size() != 1) continue;
      Value output = outputs->front().value;
      while (const Node* copy = ProducerIf(output, "Identity")) output = copy->inputs[0];
      if (Producer(output) != nullptr) continue;
      return Text("the model's output ", Quote(outputs->front().name), " is ",
                  output.def()->tensor == nullptr ? "its own input " : "the constant ",
                  Describe(output), ". Check the export.");
    }
    if (!candidates.empty()) {
      return Text("the loss (", loss.type(), ") depends on no parameter, such as ",
                  Describe(candidates[0]), ".", causes, " Check `--loss-input`.");
    }
    if (std::ranges::any_of(tensors_, [this](Value value) { return IsParameter(value); })) {
      return "every parameter is `--frozen`. Freeze fewer.";
    }
    const std::vector<const Node*> nodes = AllNodes({loss});
    const auto takes_adapter = [](const Node* node) {
      const std::optional<WeightProduct> product = AsWeightProduct(*node);
      return product && product->operand.quantized;
    };
    if (std::ranges::any_of(nodes, takes_adapter))
      return "the model's weights are quantized to integers. To train adapters on them, give "
             "`--lora '*'`.";
    std::vector<std::string> floats;
    for (const Value value : tensors_) {
      if (QuantizedRange(value.dtype()) && value.rank() > 1) {
        return Text("the model's weights, such as ", Describe(value),
                    ", are quantized to integers in layers that take no adapters. Start from the "
                    "float model.");
      }
      if (IsFloat(value.dtype()) && !value.def()->baked &&
          Activity(rules_, {loss}, {value}).IsActive(value))
        floats.push_back(value.def()->name);
      if (floats.size() > 4) break;
    }
    if (!floats.empty()) {
      return Text("the model's float tensors, such as ", QuoteAll(floats, 4),
                  ", all look like constants. To train one all the same, give `--requires-grad ",
                  QuoteArgument(floats[0]), "`.");
    }
    const auto is_foreign = [](const Node* node) {
      return node->domain == "ai.onnx.ml" &&
             IsOneOf(node->op_type, {"TreeEnsemble", "TreeEnsembleClassifier",
                                     "TreeEnsembleRegressor", "SVMClassifier", "SVMRegressor"});
    };
    if (const auto found = std::ranges::find_if(nodes, is_foreign); found != nodes.end()) {
      return Text("what the model has learnt lies in the attributes of ", Describe(**found),
                  ", which gradients cannot train. Fit it again with the library that made it.");
    }
    return "the model has no parameters. If its weights are inputs, export it with its weights.";
  }

  bool GoesIntoCheckpoint(Value frozen) {
    if (options_.target != Target::kOrt) return false;
    if (OrtCheckpointHolds(frozen.dtype()) && !frozen.def()->baked) return true;
    warnings_.push_back(Text("the frozen ", Describe(frozen), " stays in the models, because ",
                             frozen.def()->baked
                                 ? "it decides a shape."
                                 : "ONNX Runtime's checkpoint cannot hold its type."));
    return false;
  }

  const Rules& rules_;
  const ExportRecord& record_;
  const Model& forward_;
  const Options& options_;
  Leniency leniency_;
  std::vector<std::string>& warnings_;
  Doubts doubts_;
  NonParameters non_parameters_;
  Values tensors_;
  ValueSet initializers_;
  ValueSet statistics_;
  Selections selections_;
  ValueSet named_;
  ValueSet fresh_;
  ValueSet frozen_;
  absl::flat_hash_map<const ValueDef*, WeightRepair> ties_;  // By the copy.
};

// Forgets the values of the stored tensors and of all that inference computed from them, and
// learns those of the small tensors that stay constants.
void SettleConstants(const Values& tensors, const Values& stored, const Values& roots) {
  ValueSet variable = SetOf(stored);
  for (const Value value : tensors) {
    if (variable.contains(value.def())) {
      value.def()->contents.reset();
    } else if (!value.def()->contents) {
      TrackContents(value);
    }
  }
  const auto is_variable = [&](Value input) { return variable.contains(input.def()); };
  for (const Node* node : AllNodes(roots)) {
    if (node->Is("Shape") || node->Is("Size") || std::ranges::none_of(node->inputs, is_variable))
      continue;
    for (const Value output : node->outputs) {
      if (output.def()->contents) variable.insert(output.def());
      output.def()->contents.reset();
    }
  }
}

}  // namespace

Values Parameters::differentiated() const {
  Values all = trainable;
  all.insert(all.end(), inputs.begin(), inputs.end());
  return all;
}

absl::StatusOr<Parameters> ChooseParameters(Arena& arena, const Rules& rules,
                                            const ImportedModel& model, const ExportRecord& record,
                                            const std::vector<Selection::Glob>& adapters,
                                            Model& forward, const Options& options,
                                            Leniency leniency, Values& training_roots,
                                            std::vector<std::string>& warnings) {
  Chooser chooser(rules, model, record, forward, options, leniency, warnings);
  ASSIGN_OR_RETURN(Values candidates, chooser.Candidates(model, adapters, training_roots));
  Rewriter tying(arena);
  RETURN_IF_ERROR(chooser.Tie(model, candidates, tying));
  if (chooser.has_ties()) {
    // In one run, so that both go on sharing their nodes.
    Values all = forward.roots();
    const auto count = std::ssize(all);
    all.insert(all.end(), training_roots.begin(), training_roots.end());
    all = tying.Run(all);
    forward.SetRoots({all.begin(), all.begin() + count});
    training_roots.assign(all.begin() + count, all.end());
  }
  ASSIGN_OR_RETURN(training_roots, ExpandGradientPath(arena, rules, training_roots, candidates));
  ASSIGN_OR_RETURN(Parameters chosen, chooser.Finish(training_roots[0], candidates));
  if (ChoosesByDefault(options)) WarnOfPlaceholderWeights(model, warnings);
  RETURN_IF_ERROR(CheckExportLosses(record, chooser.selections(), chosen.trainable,
                                    ChoosesByDefault(options), warnings));
  Values roots = forward.roots();
  roots.insert(roots.end(), training_roots.begin(), training_roots.end());
  SettleConstants(chooser.tensors(), chosen.stored, roots);
  return chosen;
}

}  // namespace onnxgrad
