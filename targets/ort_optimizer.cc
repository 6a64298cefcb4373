#include "targets/ort_optimizer.h"

#include <algorithm>

#include "targets/layout.h"

namespace onnxgrad {
namespace {

constexpr char kAdamW[] = "AdamWOptimizer";
constexpr char kSgd[] = "SGDOptimizerV2";

// The options that give the same optimizer as the node.
absl::StatusOr<Options> OptionsOf(const Node& node, const Ports& outputs) {
  const NodeView n = View(node);
  const bool is_sgd = node.op_type == kSgd;
  Options options{.target = Target::kStandard, .optimizer = OptimizerType::kSgd};
  if (!is_sgd) {
    options.optimizer = OptimizerType::kAdamW;
    options.adamw_mode = n.Int("adam_mode") == 0 ? AdamWMode::kTorch : AdamWMode::kOnnxblock;
    options.betas = {n.Float("alpha", 0.9), n.Float("beta", 0.999)};
    options.eps = n.Float("epsilon", 1e-8);
    options.weight_decay = n.Float("weight_decay", 0.01);
    options.bias_correction = n.Int("correct_bias", 1) != 0;
  }
  Values operands = node.inputs;
  std::vector<std::string> expected;
  for (const PortInfo& input : OrtOptimizerInputs(is_sgd ? 0 : 2)) {
    if (input.role != Role::kLearningRate && !(is_sgd && input.role == Role::kStep))
      expected.push_back(input.name);
  }
  while (!operands.empty() && !operands.back()) operands.pop_back();
  // The last operand of --skip-nonfinite says whether to take the step.
  options.skip_nonfinite = operands.size() == expected.size() + 2 &&
                           std::ranges::count(outputs, kGradientNorm, &Port::name) > 0;
  if (options.skip_nonfinite) operands.pop_back();
  std::vector<std::string> found;
  for (size_t i = 1; i < operands.size(); ++i) {
    if (const Node* clip = Producer(operands[i]);
        clip != nullptr && clip->IsMicrosoft("InplaceClipGradNorm")) {
      options.clip_grad_norm = View(*clip).Float("max_norm", 1);
      operands[i] = View(*clip).x();
    }
    found.push_back(operands[i] ? operands[i].def()->name : "");
  }
  if (found == expected && n.x(0)) return options;
  return Refusal("after the learning rate, ", Describe(node), " reads ", QuoteAll(found), ", not ",
                 QuoteAll(expected), ". Only clipping and changes to the learning rate can be ",
                 "converted. Run these artifacts on onnxruntime-training.");
}

}  // namespace

bool IsOrtOptimizerModel(const onnx::GraphProto& graph) {
  return std::ranges::any_of(graph.node(), [](const onnx::NodeProto& node) {
    return node.domain() == kMicrosoftDomain && IsOneOf(node.op_type(), {kAdamW, kSgd});
  });
}

absl::StatusOr<OrtOptimizer> ReadOrtOptimizer(Arena& arena, const ModelFile::Ptr& file) {
  ASSIGN_OR_RETURN(const ImportedModel source, ImportModel(arena, file, {}));
  for (const Node* node : TopologicalOrder(source.roots(), nullptr)) {
    if (!node->IsMicrosoft(kAdamW) && !node->IsMicrosoft(kSgd)) continue;
    ASSIGN_OR_RETURN(Options options, OptionsOf(*node, source.outputs));
    return OrtOptimizer{std::move(options), source.inputs, node->inputs[0]};
  }
  return Refusal(file->label(), " has neither ", kAdamW, " nor ", kSgd,
                 ". Give the optimizer model.");
}

}  // namespace onnxgrad
