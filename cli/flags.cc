#include "flags.h"

#include <CLI/CLI.hpp>
#include <charconv>
#include <iostream>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace onnxgrad::cli {
namespace {

using Names = std::vector<std::string>;

// CLI11 gives meanings of its own to values such as "[a,b]", "{}", "%%" and "++", which are fine
// names of tensors. They pass through it behind this character.
constexpr char kShield = '\x01';

std::string Shield(std::string argument) {
  // In "--name=value" the value follows the sign; without a sign, this wraps around to zero.
  const size_t start = argument.starts_with("--") ? argument.find('=') + 1 : 0;
  if (argument[start] == kShield ||
      std::string_view("[{%+").find(argument[start]) != std::string_view::npos) {
    argument.insert(start, 1, kShield);
  }
  return argument;
}

std::string Unshield(std::string value) {
  if (value.starts_with(kShield)) value.erase(0, 1);
  return value;
}

template <typename Enum>
std::string Choices(const std::map<std::string, Enum>& names) {
  std::string text;
  for (const auto& [name, choice] : names) text += (text.empty() ? "" : "|") + name;
  return text;
}

template <typename Enum, typename Field>
void AddChoice(CLI::App& app, const std::string& flag, const std::map<std::string, Enum>& names,
               Field& field, const std::string& help) {
  const auto choose = [flag, &names, &field](const std::string& name) {
    if (!names.contains(name)) {
      throw CLI::ValidationError(flag, "'" + name + "' is not one of " + Choices(names));
    }
    field = names.at(name);
  };
  app.add_option_function<std::string>(flag, choose, help)->type_name(Choices(names));
}

// Stricter than CLI11, which reads "" as 0 and "010" as 8, and clamps what is too large.
template <typename Number>
Number ParseNumber(const std::string& flag, const std::string& text) {
  Number number{};
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, number);
  if (error == std::errc::result_out_of_range) {
    throw CLI::ValidationError(flag, "'" + text + "' is out of range");
  }
  if (error != std::errc() || end != last) {
    throw CLI::ValidationError(
        flag, "'" + text + "' is not " + (std::integral<Number> ? "an integer" : "a number"));
  }
  return number;
}

template <typename Number>
void AddNumber(CLI::App& app, const std::string& flag, std::optional<Number>& field,
               const std::string& help) {
  const auto parse = [flag, &field](const std::string& text) {
    field = ParseNumber<Number>(flag, text);
  };
  app.add_option_function<std::string>(flag, parse, help)
      ->type_name(std::integral<Number> ? "N" : "X");
}

CLI::Option* AddPath(CLI::App& app, const std::string& flag, std::filesystem::path& field,
                     const std::string& help) {
  return app.add_option_function<std::string>(
      flag, [&field](const std::string& path) { field = path; }, help);
}

void AddList(CLI::App& app, const std::string& flag, const std::string& placeholder,
             const std::function<void(const Names&)>& take, const std::string& help) {
  app.add_option_function<Names>(flag, take, help)->type_name(placeholder);
}

auto Into(auto& field) {
  return [&field](const Names& names) { field = names; };
}

void ChooseLoss(const std::string& name, Options& options) {
  std::error_code ignored;
  if (LossNames().contains(name)) {
    options.loss = LossNames().at(name);
  } else if (std::filesystem::exists(name, ignored)) {
    options.loss_model = name;
  } else {
    throw CLI::ValidationError(
        "--loss", "'" + name + "' is neither a file nor one of " + Choices(LossNames()));
  }
}

void PinDim(const std::string& pin, Options& options) {
  const size_t sign = pin.rfind('=');
  if (sign == std::string::npos || sign == 0) {
    throw CLI::ValidationError("--dim", "'" + pin + "' is not NAME=SIZE, such as batch=8");
  }
  const auto size = ParseNumber<int64_t>("--dim", pin.substr(sign + 1));
  const auto& [name, pinned] = *options.dims.emplace(pin.substr(0, sign), size).first;
  if (pinned != size) throw CLI::ValidationError("--dim", "'" + name + "' is given two sizes");
}

void AddOutputFlags(CLI::App& app, Options& options) {
  app.option_defaults()->group("Output");
  AddPath(app, "-o,--output-dir", options.output_directory, "Where to write (default: here)")
      ->type_name("DIR");
  AddChoice(app, "--target", TargetNames(), options.target,
            "ONNX Runtime's training API (default), or any inference runtime");
  AddList(app, "--additional-output", "NAME", Into(options.additional_outputs),
          "Tensors to return after the loss");
  AddList(
      app, "--dim", "NAME=SIZE",
      [&options](const Names& pins) {
        for (const std::string& pin : pins) PinDim(pin, options);
      },
      "Gives symbolic dimensions a fixed size");
  AddNumber(app, "--opset", options.opset, "Default: the model's; at least 18, for ort at most 21");
  app.add_flag("--recompute", options.recompute,
               "Saves memory: the backward pass rebuilds activations");
  app.add_flag("--step-model", options.step_model,
               "Also writes forward, backward and update as one graph (target standard)");
  app.add_flag("--no-fuse", options.no_fuse, "Leaves out fused vendor kernels (target ort)");
  app.add_option("--prefix", options.prefix, "Goes before each file name");
  app.add_flag("--nominal-checkpoint", options.nominal_checkpoint,
               "Also writes a checkpoint without the weights' data");
  app.add_flag("--dry-run", options.dry_run, "Validates and reports, but writes nothing");
}

void AddLossFlags(CLI::App& app, Options& options) {
  app.option_defaults()->group("Loss");
  app.add_option_function<std::string>(
         "--loss", [&options](const std::string& name) { ChooseLoss(name, options); },
         "Default none: the first output is the loss. FILE is an ONNX model")
      ->type_name(Choices(LossNames()) + "|FILE");
  AddList(app, "--loss-input", "NAME", Into(options.loss_inputs),
          "The tensor that the loss reads; a second one is the target");
  AddNumber(app, "--class-axis", options.class_axis, "The axis of the scores that holds classes");
  AddNumber(app, "--ignore-index", options.ignore_index, "The label to skip (default -100 and -1)");
  AddNumber(app, "--label-smoothing", options.label_smoothing, "From 0 (default) to 1");
  AddChoice(app, "--reduction", ReductionNames(), options.reduction, "Default: mean");
}

void AddOptimizerFlags(CLI::App& app, Options& options) {
  app.option_defaults()->group("Optimizer");
  AddChoice(app, "--optimizer", OptimizerNames(), options.optimizer, "Default: adamw");
  AddChoice(app, "--adamw-mode", AdamWModeNames(), options.adamw_mode,
            "Whose formula and defaults AdamW takes (default: onnxblock)");
  using Pair = std::pair<std::string, std::string>;
  const auto parse_betas = [&options](const Pair& betas) {
    options.betas = {ParseNumber<double>("--betas", betas.first),
                     ParseNumber<double>("--betas", betas.second)};
  };
  app.add_option_function<Pair>("--betas", parse_betas, "AdamW's decay rates (default 0.9 0.999)")
      ->type_name("A B");
  AddNumber(app, "--eps", options.eps, "AdamW's epsilon (default 1e-6; torch: 1e-8)");
  AddNumber(app, "--weight-decay", options.weight_decay, "Default 0; torch: 0.01");
  AddNumber(app, "--momentum", options.momentum, "SGD's momentum, on target standard");
  AddNumber(app, "--clip-grad-norm", options.clip_grad_norm, "The most that the L2 norm may be");
}

void AddGradientFlags(CLI::App& app, Options& options) {
  app.option_defaults()->group("Parameters and gradients");
  AddList(app, "--requires-grad", "PATTERN", Into(options.requires_grad),
          "What to train: names, globs or @FILE (default: every parameter)");
  AddList(app, "--frozen", "PATTERN", Into(options.frozen), "What not to train");
  AddList(app, "--lora", "PATTERN", Into(options.lora),
          "Adds trainable adapters to these MatMul and Gemm weights");
  AddNumber(app, "--lora-rank", options.lora_rank, "Default 8");
  AddNumber(app, "--lora-alpha", options.lora_alpha, "Default 16");
  AddNumber(app, "--seed", options.seed, "For the adapters' initial values (default 0)");
  AddList(app, "--stop-gradient", "NAME", Into(options.stop_gradient),
          "Tensors that no gradient passes");
  AddList(
      app, "--custom-grads", "FILE",
      [&options](const Names& files) { options.custom_grads.assign(files.begin(), files.end()); },
      "ONNX models, binary or text, with functions named <Op>Grad");
}

}  // namespace

std::variant<Request, ExitCode> ParseFlags(int argc, const char* const* argv) {
  Request request;
  CLI::App app("Turns a forward ONNX model into training artifacts.", "generate-artifacts");
  app.footer("Exit status: 0 done, 1 input refused or a write failed, 2 bad usage.");
  app.set_version_flag("--version", "generate-artifacts " + Version());
  app.add_flag_callback(
      "--list-ops",
      [] {
        std::cout << FormatOperators(ListOperators());
        throw CLI::Success();
      },
      "Lists how each operator is differentiated");
  AddPath(app, "MODEL", request.model, "The forward model")->type_name("FILE")->required();
  AddOutputFlags(app, request.options);
  AddLossFlags(app, request.options);
  AddOptimizerFlags(app, request.options);
  AddGradientFlags(app, request.options);
  for (CLI::Option* option : app.get_options()) option->transform(Unshield);

  Names reversed_arguments;
  for (int i = argc - 1; i > 0; --i) reversed_arguments.push_back(Shield(argv[i]));
  try {
    app.parse(reversed_arguments);
  } catch (const CLI::Success& finished) {
    app.exit(finished);
    return ExitCode::kDone;
  } catch (const CLI::RequiredError&) {
    std::cerr << "error: MODEL is required. Put it first, so that no list option can take it for "
                 "a name.\nRun with --help for the options.\n";
    return ExitCode::kBadUsage;
  } catch (const CLI::ParseError& error) {
    std::string message = error.what();
    std::erase(message, kShield);
    std::cerr << "error: " << message << "\nRun with --help for the options.\n";
    return ExitCode::kBadUsage;
  }
  return request;
}

}  // namespace onnxgrad::cli
