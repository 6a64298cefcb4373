#include "targets/custom_ort_optimizer.h"

#include <utility>

#include "ir/proto.h"
#include "ir/schema.h"
#include "targets/layout.h"

namespace onnxgrad {
namespace {

constexpr size_t kMostMoments = 2;

absl::Status CheckLoadable(const onnx::ModelProto& model) {
  std::vector<std::string> found;
  for (const auto& input : model.graph().input()) found.push_back(input.name());
  std::vector<std::string> expected;
  for (const PortInfo& input : OrtOptimizerInputs(kMostMoments)) expected.push_back(input.name);
  if (found != expected && found != std::vector(expected.begin(), expected.end() - 1)) {
    return Refusal("ONNX Runtime's training API needs an optimizer model with the inputs ",
                   QuoteAll(expected, expected.size()),
                   " (SGD: without the last), but this one has ",
                   found.empty() ? "none" : QuoteAll(found, expected.size() + 1), ".");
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

absl::StatusOr<CustomOrtOptimizer> BuildCustomOrtOptimizer(const Options& options,
                                                           const Report& report) {
  ASSIGN_OR_RETURN(std::string serialized, options.custom_optimizer(report));
  onnx::ModelProto model;
  if (!model.ParseFromString(serialized)) return BadFile("the custom optimizer is no ONNX model.");
  RETURN_IF_ERROR(CheckLoadable(model));

  CustomOrtOptimizer optimizer{std::move(serialized)};
  optimizer.info.ir_version = static_cast<int>(model.ir_version());
  optimizer.info.inputs = OrtOptimizerInputs(model.graph().input_size() - kOrtFirstMoments);
  for (int i = 0; i < model.graph().input_size(); ++i)
    optimizer.info.inputs[i].type = TypeFromProto(model.graph().input(i).type());
  std::vector<PortInfo>& outputs = optimizer.info.outputs;
  for (const auto& output : model.graph().output()) {
    outputs.push_back({output.name(), TypeFromProto(output.type()),
                       outputs.empty() ? Role::kUpdatedFlag : Role::kOutput});
  }
  return optimizer;
}

}  // namespace onnxgrad
