#include "artifacts/options.h"

#include <limits>

#include "ir/schema.h"
#include "ir/status.h"
#include "onnxgrad/blocks.h"

namespace onnxgrad {
namespace {

void CheckRanges(const Options& options, Faults& faults) {
  constexpr double kHuge = std::numeric_limits<float>::max();
  const auto require = [&](const char* option, std::optional<double> value, bool (*holds)(double),
                           const char* range) {
    if (value && !holds(*value))
      faults.Add(BadOption(option, " must be ", range, ", not ", *value, "."));
  };
  const auto is_fraction = [](double x) { return x >= 0 && x < 1; };
  const auto is_amount = [](double x) { return x >= 0 && x <= kHuge; };
  const auto is_positive = [](double x) { return x > 0 && x <= kHuge; };
  if (options.betas) {
    require("--betas", options.betas->first, is_fraction, "at least 0 and below 1");
    require("--betas", options.betas->second, is_fraction, "at least 0 and below 1");
  }
  require("--eps", options.eps, is_amount, "finite and at least 0");
  require("--weight-decay", options.weight_decay, is_amount, "finite and at least 0");
  require("--momentum", options.momentum, is_amount, "finite and at least 0");
  require("--clip-grad-norm", options.clip_grad_norm, is_positive, "finite and above 0");
  require(
      "--label-smoothing", options.label_smoothing, [](double x) { return x >= 0 && x <= 1; },
      "from 0 to 1");
  require("--lora-alpha", options.lora_alpha, is_positive, "finite and above 0");
  constexpr int64_t kLargestRank = 65536;
  if (options.lora_rank && (*options.lora_rank < 1 || *options.lora_rank > kLargestRank)) {
    faults.Add(BadOption("--lora-rank must be from 1 to ", kLargestRank, ", not ",
                         *options.lora_rank, "."));
  }
  for (const auto& [name, size] : options.dims) {
    if (size < 0) faults.Add(BadOption("--dim ", Quote(name), " cannot be negative."));
  }
  if (options.prefix.find_first_of(std::string("/\\\0", 3)) != std::string::npos ||
      !IsUtf8(options.prefix)) {
    faults.Add(BadOption("--prefix ", Quote(options.prefix),
                         " must be part of a file name. Choose the folder with -o."));
  }
}

// An option that would have no effect is refused, since whoever gave it expects one.
void CheckRelevance(const Options& options, Faults& faults) {
  const auto needs = [&](const char* option, bool given, bool applies, const char* what) {
    if (given && !applies) faults.Add(BadOption(option, " applies only with ", what, "."));
  };
  const bool has_labels =
      options.loss == LossType::kCrossEntropy || options.loss == LossType::kCausalLm;
  const char* label_losses = "--loss cross-entropy or causal-lm";
  needs("--class-axis", options.class_axis.has_value(), has_labels, label_losses);
  needs("--ignore-index", options.ignore_index.has_value(), has_labels, label_losses);
  needs("--label-smoothing", options.label_smoothing.has_value(), has_labels, label_losses);
  needs("--reduction", options.reduction.has_value(), options.loss != LossType::kNone,
        "a built-in --loss");
  needs("a loss model", !options.loss_model.empty(), options.loss == LossType::kNone,
        "no built-in loss");
  needs("a custom loss", options.custom_loss != nullptr,
        options.loss == LossType::kNone && options.loss_model.empty(), "no other loss");
  needs("the reduction none", options.reduction == Reduction::kNone, false,
        "a custom loss's blocks");

  needs("--lora-rank", options.lora_rank.has_value(), !options.lora.empty(), "--lora");
  needs("--lora-alpha", options.lora_alpha.has_value(), !options.lora.empty(), "--lora");
  needs("--seed", options.seed.has_value(), !options.lora.empty(), "--lora");

  const bool is_adamw = options.optimizer == OptimizerType::kAdamW;
  const bool optimizes = options.optimizer != OptimizerType::kNone;
  needs("--betas", options.betas.has_value(), is_adamw, "--optimizer adamw");
  needs("--eps", options.eps.has_value(), is_adamw, "--optimizer adamw");
  needs("--adamw-mode", options.adamw_mode.has_value(), is_adamw, "--optimizer adamw");
  needs("bias_correction", options.bias_correction.has_value(), is_adamw, "--optimizer adamw");
  // ONNX Runtime's kernel has no such variant.
  needs("bias_correction=false", options.bias_correction == false,
        options.adamw_mode != AdamWMode::kTorch, "--adamw-mode onnxblock");
  needs("a custom optimizer", options.custom_optimizer != nullptr,
        !optimizes && options.target == Target::kOrt, "--target ort and no other optimizer");
  needs("--momentum", options.momentum.has_value(), options.optimizer == OptimizerType::kSgd,
        "--optimizer sgd");
  needs("--weight-decay", options.weight_decay.has_value(), optimizes, "an --optimizer");
  needs("--step-model", options.step_model, optimizes, "an --optimizer");
  needs("--clip-grad-norm", options.clip_grad_norm.has_value(), optimizes, "an --optimizer");
}

void CheckTarget(const Options& options, Faults& faults) {
  const bool is_ort = options.target == Target::kOrt;
  const int newest = is_ort ? kNewestOrtOpset : NewestOpset();
  if (options.opset && (*options.opset < kOldestOutputOpset || *options.opset > newest)) {
    faults.Add(Refusal("--opset ", *options.opset, " is not from ", kOldestOutputOpset, " to ",
                       newest,
                       is_ort ? ", which is the newest that ONNX Runtime's training API loads. "
                                "Newer ones need --target standard."
                              : "."));
  }
  if (is_ort && options.step_model) {
    faults.Add(Refusal(
        "ONNX Runtime's training API has no place for a --step-model. Use --target standard."));
  }
  if (!is_ort && options.nominal_checkpoint) {
    faults.Add(Refusal(
        "--nominal-checkpoint is a format of ONNX Runtime's training API. It needs --target ort."));
  }
  if (!is_ort || options.optimizer != OptimizerType::kSgd) return;
  for (const auto& [option, value] : {std::pair("--momentum", options.momentum),
                                      std::pair("--weight-decay", options.weight_decay)}) {
    if (value.value_or(0) == 0) continue;
    faults.Add(Refusal("the SGD of ONNX Runtime's training API has no ", option,
                       ". Use --target standard, or --optimizer adamw."));
  }
}

}  // namespace

absl::Status CheckOptions(const Options& options) {
  Faults faults;
  CheckRanges(options, faults);
  CheckRelevance(options, faults);
  CheckTarget(options, faults);
  return faults.status();
}

Ints IgnoredLabels(const Options& options) {
  return options.ignore_index ? Ints{*options.ignore_index} : CrossEntropyOptions().ignored_labels;
}

const std::map<std::string, Target>& TargetNames() {
  static const auto& names =
      *new std::map<std::string, Target>{{"ort", Target::kOrt}, {"standard", Target::kStandard}};
  return names;
}

const std::map<std::string, LossType>& LossNames() {
  static const auto& names =
      *new std::map<std::string, LossType>{{"none", LossType::kNone},
                                           {"cross-entropy", LossType::kCrossEntropy},
                                           {"causal-lm", LossType::kCausalLm},
                                           {"mse", LossType::kMse},
                                           {"l1", LossType::kL1},
                                           {"bce-with-logits", LossType::kBceWithLogits}};
  return names;
}

const std::map<std::string, Reduction>& ReductionNames() {
  static const auto& names =
      *new std::map<std::string, Reduction>{{"mean", Reduction::kMean}, {"sum", Reduction::kSum}};
  return names;
}

const std::map<std::string, OptimizerType>& OptimizerNames() {
  static const auto& names =
      *new std::map<std::string, OptimizerType>{{"none", OptimizerType::kNone},
                                                {"adamw", OptimizerType::kAdamW},
                                                {"sgd", OptimizerType::kSgd}};
  return names;
}

const std::map<std::string, AdamWMode>& AdamWModeNames() {
  static const auto& names = *new std::map<std::string, AdamWMode>{
      {"onnxblock", AdamWMode::kOnnxblock}, {"torch", AdamWMode::kTorch}};
  return names;
}

std::string Version() { return ONNXGRAD_VERSION; }

}  // namespace onnxgrad
