// Turns a forward ONNX model into training artifacts. docs/cli.md explains each option.
//
// A refusal's message names the cause and the remedy. Its code tells the kind:
//   kInvalidArgument     an option is out of range, or does not go with the others
//   kNotFound            a name or pattern matches nothing in the model
//   kDataLoss            a file is no ONNX model, or is damaged
//   kFailedPrecondition  the model is invalid, or cannot be trained as asked
//   kUnimplemented       a gradient rule is missing or wrong
//   kResourceExhausted   a limit is exceeded
//   kUnavailable         a file cannot be read or written
//   kCancelled           `on_progress` returned false

#ifndef ONNXGRAD_ARTIFACTS_H_
#define ONNXGRAD_ARTIFACTS_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxgrad/gradients.h"
#include "onnxgrad/types.h"

namespace onnxgrad {

class Forward;  // See onnxgrad/blocks.h.
struct Report;

enum class Target : uint8_t { kOrt, kStandard };
enum class LossType : uint8_t { kNone, kCrossEntropy, kCausalLm, kMse, kL1, kBceWithLogits };
enum class Reduction : uint8_t { kMean, kSum, kNone };  // kNone is for blocks alone.
enum class OptimizerType : uint8_t { kNone, kAdamW, kSgd };
enum class AdamWMode : uint8_t { kOnnxblock, kTorch };

struct Progress {
  std::string stage;
  uint64_t done = 0;   // Bytes, while writing.
  uint64_t total = 0;  // Zero in the other stages.
};

struct Options {
  Target target = Target::kOrt;

  LossType loss = LossType::kNone;
  std::filesystem::path loss_model;  // An ONNX model that computes the loss, in place of `loss`.
  std::function<Value(Forward&)> custom_loss;  // Or a function that builds it.
  std::vector<std::string> loss_inputs;
  std::optional<int64_t> class_axis;
  std::optional<int64_t> ignore_index;
  std::optional<double> label_smoothing;
  std::optional<Reduction> reduction;

  OptimizerType optimizer = OptimizerType::kAdamW;
  std::optional<AdamWMode> adamw_mode;
  std::optional<std::pair<double, double>> betas;
  std::optional<double> eps;
  std::optional<double> weight_decay;
  std::optional<double> momentum;
  std::optional<double> clip_grad_norm;
  std::optional<bool> bias_correction;

  // Target `ort` with OptimizerType::kNone: returns a serialized optimizer model for the parameters
  // in the report. It is written with the other files.
  std::function<absl::StatusOr<std::string>(const Report&)> custom_optimizer;

  // Each entry is a name, a glob, or "@FILE". Without `requires_grad`, all parameters train.
  std::optional<std::vector<std::string>> requires_grad;
  std::vector<std::string> frozen;
  bool allow_unknown_frozen = false;  // An entry of `frozen` that matches nothing only warns.
  bool allow_no_parameters = false;   // Having nothing to train only warns.
  bool allow_input_buffers = false;   // Target `ort` accumulates the gradients of inputs too.

  // Patterns of the weights that get adapters. Then nothing else trains unless it is named.
  std::vector<std::string> lora;
  std::optional<int64_t> lora_rank;
  std::optional<double> lora_alpha;
  std::optional<int64_t> seed;  // Of the adapters' initial values.

  std::vector<std::string> additional_outputs;

  GradientRegistry gradients;  // These win over the rules of `custom_grads`.
  std::vector<std::filesystem::path> custom_grads;
  std::vector<std::string> stop_gradient;

  std::map<std::string, int64_t> dims;
  std::optional<int> opset;
  bool recompute = false;
  bool step_model = false;
  bool no_fuse = false;

  std::filesystem::path output_directory = ".";
  std::string prefix;
  bool nominal_checkpoint = false;
  bool dry_run = false;
  bool return_models = false;  // Fills in Report::File::content, in a dry run too.

  // Called often, on the calling thread. Returning false cancels, and leaves the folder as it was.
  std::function<bool(const Progress&)> on_progress;
};

// What was generated, or what would be in a dry run.
struct Report {
  struct Entry {
    std::string name;
    Type type;
    std::string note;           // For a constant, why it is no parameter.
    std::string original_name;  // The weight's name before the export, if that renamed it.
    bool transposed = false;    // Whether the export stored the original's transpose.
  };
  struct File {
    std::string name;
    uint64_t size = 0;
    std::string content;  // With `return_models`: of the models and their external data.
  };

  Target target = Target::kOrt;
  int opset = 0;
  bool dry_run = false;
  std::vector<Entry> inputs;   // The model's, then the loss's.
  std::vector<Entry> outputs;  // The loss, then the additional outputs.
  std::string loss;
  std::optional<int64_t> class_axis;
  std::string optimizer;
  std::vector<Entry> trainable;
  std::vector<Entry> input_gradients;
  std::vector<Entry> frozen;
  std::vector<Entry> statistics;
  std::vector<Entry> constants;         // Float initializers that are no parameters.
  std::optional<uint64_t> step_memory;  // An estimate in bytes, once all dims are numbers.
  std::vector<File> files;
  std::vector<File>
      referenced_files;  // The model's data files, where the artifacts read them in place.
  std::vector<std::string> warnings;
};

absl::StatusOr<Report> GenerateArtifacts(const std::filesystem::path& model,
                                         const Options& options);

// The same for a serialized ModelProto. It must hold its weights itself, unless `origin` names the
// file that it stems from, beside which its external data lies.
absl::StatusOr<Report> GenerateArtifactsFromBytes(std::string model, const Options& options,
                                                  const std::filesystem::path& origin = {});

// The report as the CLI prints it, without the warnings.
std::string FormatReport(const Report& report);

// The spellings of the choices, as the CLI, Python and the manifest have them.
const std::map<std::string, Target>& TargetNames();
const std::map<std::string, LossType>& LossNames();
const std::map<std::string, Reduction>& ReductionNames();
const std::map<std::string, OptimizerType>& OptimizerNames();
const std::map<std::string, AdamWMode>& AdamWModeNames();

std::string Version();

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_H_
