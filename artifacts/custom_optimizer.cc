#include "artifacts/custom_optimizer.h"

#include <array>
#include <utility>

#include "artifacts/options.h"
#include "ir/proto.h"
#include "ir/schema.h"

namespace onnxgrad {
namespace {

// The names that the runtime feeds, in its order, and their roles. SGD lacks the last.
constexpr std::array<std::pair<const char*, const char*>, 6> kInputs = {
    {{"learning_rate", "learning_rate"},
     {"step", "step"},
     {"params", "parameter"},
     {"gradients", "gradient"},
     {"first_order_moments", "optimizer_state"},
     {"second_order_moments", "optimizer_state"}}};

absl::Status CheckLoadable(const onnx::ModelProto& model) {
  std::vector<std::string> found;
  for (const auto& input : model.graph().input()) found.push_back(input.name());
  std::vector<std::string> expected;
  for (const auto& [name, role] : kInputs) expected.emplace_back(name);
  if (found != expected && found != std::vector(expected.begin(), expected.end() - 1)) {
    return Refusal("ONNX Runtime's training API needs an optimizer model with the inputs ",
                   QuoteAll(expected, kInputs.size()),
                   " (SGD: without the last), but this one has ",
                   found.empty() ? "none" : QuoteAll(found, kInputs.size() + 1), ".");
  }
  if (model.graph().output().empty())
    return Refusal("the optimizer model has no output. Return the optimizer node's flag.");
  for (const auto& opset : model.opset_import()) {
    if (!CanonicalDomain(opset.domain()).empty() || opset.version() <= kNewestOrtOpset) continue;
    return Refusal("the optimizer model has opset ", opset.version(),
                   ", but ONNX Runtime's training API loads at most ", kNewestOrtOpset, ".");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CustomOptimizer> BuildCustomOptimizer(const Options& options, const Report& report) {
  ASSIGN_OR_RETURN(std::string serialized, options.custom_optimizer(report));
  onnx::ModelProto model;
  if (!model.ParseFromString(serialized)) return BadFile("the custom optimizer is no ONNX model.");
  RETURN_IF_ERROR(CheckLoadable(model));

  CustomOptimizer optimizer{.signature = {.name = "optimizer"},
                            .saved = {.ir_version = static_cast<int>(model.ir_version())}};
  optimizer.saved.content.Append(std::move(serialized));
  Ports& inputs = optimizer.signature.inputs;
  for (const auto& input : model.graph().input())
    inputs.push_back(
        {input.name(), {}, TypeFromProto(input.type()), kInputs[inputs.size()].second});
  Ports& outputs = optimizer.signature.outputs;
  for (const auto& output : model.graph().output()) {
    outputs.push_back({output.name(),
                       {},
                       TypeFromProto(output.type()),
                       outputs.empty() ? "updated_flag" : "output"});
  }
  return optimizer;
}

}  // namespace onnxgrad
