#include <array>

#include "base/status.h"
#include "onnx/onnx_pb.h"
#include "onnxgrad/artifacts.h"
#include "onnxgrad/shapes.h"
#include "tests/fuzz/targets.h"

namespace onnxgrad {
namespace {

// Spends a number on a series of choices. Zero makes the first choice every time.
class Choices {
 public:
  explicit Choices(uint64_t number) : rest_(number) {}

  int Below(int count) {
    const auto choice = static_cast<int>(rest_ % count);
    rest_ /= count;
    return choice;
  }
  bool OneIn(int count) { return Below(count) == count - 1; }

 private:
  uint64_t rest_;
};

void ChooseLoss(Choices& choices, Options& options) {
  using enum LossType;
  constexpr std::array kLosses = {kMse,  kMse,          kMse,      kL1,
                                  kNone, kCrossEntropy, kCausalLm, kBceWithLogits};
  options.loss = kLosses[choices.Below(kLosses.size())];
  if (options.loss != kNone && choices.OneIn(2)) options.reduction = Reduction::kSum;
  if (options.loss != kCrossEntropy && options.loss != kCausalLm) return;
  if (choices.OneIn(3)) options.class_axis = choices.Below(7) - 3;
  if (choices.OneIn(2)) options.ignore_index = 0;
  if (choices.OneIn(2)) options.label_smoothing = 0.1;
}

void ChooseNames(const onnx::GraphProto& graph, Choices& choices, Options& options) {
  const auto name_in = [&choices](const auto& list) {
    return list.empty() ? "" : list[choices.Below(list.size())].name();
  };
  const auto inner_name = [&]() -> std::string {
    if (graph.node().empty()) return "";
    const onnx::NodeProto& node = graph.node(choices.Below(graph.node_size()));
    return node.output().empty() ? "" : *node.output().rbegin();
  };
  if (options.loss != LossType::kNone && graph.output_size() > 1) {
    options.loss_inputs = {name_in(graph.output())};
  }
  switch (choices.Below(12)) {
      // clang-format off
    case 1: options.requires_grad = {name_in(graph.initializer())}; break;
    case 2: options.requires_grad = {"*", name_in(graph.input())}; break;
    case 3: options.requires_grad = {inner_name()}; break;
    case 4: options.frozen = {name_in(graph.initializer())}; break;
    case 5: options.additional_outputs = {inner_name()}; break;
    case 6: options.stop_gradient = {inner_name()}; break;
    case 7: options.loss_inputs = {inner_name()}; break;
    case 8: options.dims = {{"n", choices.Below(4)}}; break;
    default: break;
      // clang-format on
  }
}

Options ChooseOptions(const onnx::GraphProto& graph, Choices& choices) {
  Options options{.target = choices.OneIn(2) ? Target::kOrt : Target::kStandard, .dry_run = true};
  ChooseLoss(choices, options);
  if (choices.OneIn(3)) options.optimizer = OptimizerType::kSgd;
  if (choices.OneIn(4)) options.clip_grad_norm = 1;
  if (choices.OneIn(4)) options.opset = 18 + choices.Below(options.target == Target::kOrt ? 4 : 10);
  options.nominal_checkpoint = options.target == Target::kOrt && choices.OneIn(4);
  ChooseNames(graph, choices, options);
  options.recompute = choices.OneIn(3);
  if (choices.OneIn(3))
    (options.target == Target::kOrt ? options.no_fuse : options.step_model) = true;
  if (choices.OneIn(6)) options.lora = {"*"};
  return options;
}

absl::Status CheckPrintable(const std::string& text) {
  if (Printable(text, /*is_message=*/true) == text) return absl::OkStatus();
  return absl::InternalError(Text("a text has control characters: ", Printable(text)));
}

absl::Status CheckOutcome(const absl::Status& status) {
  if (absl::IsInternal(status) || absl::IsUnknown(status)) return status;
  return CheckPrintable(std::string(status.message()));
}

}  // namespace

absl::Status FuzzPipeline(const std::string& input) {
  onnx::ModelProto model;
  if (!model.ParseFromString(input)) model.Clear();
  Choices choices(model.model_version());
  if (choices.OneIn(5)) {
    const ShapeOptions options{.auto_merge = choices.OneIn(2),
                               .guess_output_rank = choices.OneIn(2)};
    return CheckOutcome(InferShapes(input, options).status());
  }
  const absl::StatusOr<Report> report =
      GenerateArtifactsFromBytes(input, ChooseOptions(model.graph(), choices));
  return report.ok() ? CheckPrintable(FormatReport(*report)) : CheckOutcome(report.status());
}

}  // namespace onnxgrad
