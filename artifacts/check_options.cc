#include "artifacts/check_options.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "ir/schema.h"
#include "loss/kind.h"
#include "targets/layout.h"

namespace onnxgrad {
namespace {

std::string NameOf(const OptionInfo& info) {
  return info.flag != nullptr ? info.flag : info.keyword;
}

// The numbers that an option holds.
std::vector<double> NumbersOf(const auto& /*no_number*/) { return {}; }
std::vector<double> NumbersOf(const std::optional<std::pair<double, double>>& pair) {
  return pair ? std::vector{pair->first, pair->second} : std::vector<double>();
}
template <typename Number>
  requires std::is_arithmetic_v<Number>
std::vector<double> NumbersOf(const std::optional<Number>& number) {
  return std::vector<double>(number ? 1 : 0, number.value_or(0));
}

void CheckRanges(const Options& options, Faults& faults) {
  ForEachOption([&](auto field, const OptionInfo& info) {
    const auto [in_words, least, most] = info.range;
    for (const double number : NumbersOf(options.*field)) {
      if (in_words == nullptr || (number >= least && number <= most)) continue;
      faults.Add(BadOption(NameOf(info), " must be ", in_words, ", not ", number, "."));
    }
  });
  for (const auto& [name, size] : options.dims) {
    if (size < 0) faults.Add(BadOption("--dim ", Quote(name), " cannot be negative."));
  }
  if (options.prefix.find_first_of(std::string("/\\\0", 3)) != std::string::npos ||
      !IsUtf8(options.prefix)) {
    faults.Add(BadOption("--prefix ", Quote(options.prefix),
                         " must be part of a file name. Choose the folder with -o."));
  }
}

// Refuses the options that belong to other kinds of loss, or of optimizer, than the chosen one.
template <typename Kind, typename Choice>
void CheckBelongTo(const std::vector<Kind>& kinds, Choice chosen, const char* flag,
                   const Options& options, Faults& faults) {
  ForEachOption([&](auto field, const OptionInfo& info) {
    if constexpr (requires { (options.*field).has_value(); }) {
      std::vector<std::string> takers;
      for (const Kind& kind : kinds) {
        if (std::ranges::count(kind.keywords, std::string(info.keyword)) == 0) continue;
        if (kind.type == chosen) return;
        takers.push_back(kind.name);
      }
      if (takers.empty() || !(options.*field).has_value()) return;
      faults.Add(BadOption(NameOf(info), " applies only with ", flag, " ",
                           absl::StrJoin(takers, " or "), "."));
    }
  });
}

// An option that would have no effect is refused, since whoever gave it expects one.
void CheckRelevance(const Options& options, Faults& faults) {
  const OptimizerType built_in = options.update_rule ? OptimizerType::kNone : options.optimizer;
  CheckBelongTo(AllLossKinds(), options.loss, "--loss", options, faults);
  CheckBelongTo(AllOptimizerKinds(), built_in, "--optimizer", options, faults);
  const auto needs = [&](const char* option, bool given, bool applies, const char* what) {
    if (given && !applies) faults.Add(BadOption(option, " applies only with ", what, "."));
  };
  needs("a loss model", !options.loss_model.empty(), options.loss == LossType::kNone,
        "no built-in loss");
  needs("a custom loss", options.custom_loss != nullptr,
        options.loss == LossType::kNone && options.loss_model.empty(), "no other loss");
  needs("the reduction none", options.reduction == Reduction::kNone, false,
        "a custom loss's blocks");

  needs("--lora-rank", options.lora_rank.has_value(), !options.lora.empty(), "--lora");
  needs("--lora-alpha", options.lora_alpha.has_value(), !options.lora.empty(), "--lora");
  needs("--seed", options.seed.has_value(), !options.lora.empty(), "--lora");

  needs("--memory-budget", options.memory_budget.has_value(), !options.recompute,
        "no --recompute, as it decides that itself");

  const bool optimizes = options.optimizer != OptimizerType::kNone || options.update_rule;
  needs("a custom optimizer", options.custom_optimizer != nullptr,
        !optimizes && options.target == Target::kOrt, "--target ort and no other optimizer");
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
  faults.Add(MakeOptimizer(options).status());
}

}  // namespace

absl::Status CheckOptions(const Options& options) {
  Faults faults;
  CheckRanges(options, faults);
  CheckRelevance(options, faults);
  CheckTarget(options, faults);
  return faults.status();
}

}  // namespace onnxgrad
