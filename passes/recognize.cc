#include "passes/recognize.h"

#include "ir/dim.h"
#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

// Where(IsNaN(s), 0, s) of a softmax s is how PyTorch exports attention, for rows that are masked
// whole. Step by step, the NaN in s would reach the gradient.
std::optional<Values> SafeSoftmax(const Node& node) {
  if (!node.Is("Where")) return std::nullopt;
  const Node* test = ProducerIf(node.inputs[0], "IsNaN");
  const Node* softmax = ProducerIf(node.inputs[2], "Softmax");
  if (test == nullptr || softmax == nullptr || !Identical(test->inputs[0], node.inputs[2]) ||
      node.inputs[1].constant_scalar() != 0 ||
      !SameShape(node.outputs[0].type().shape, node.inputs[2].type().shape)) {
    return std::nullopt;
  }
  return View(node).builder().CustomOp(kInternalDomain, "SafeSoftmax", {softmax->inputs[0]},
                                       softmax->attributes, {node.outputs[0].type()});
}

}  // namespace

Values RecognizeComposites(Arena& arena, const Values& roots) {
  const auto hook = [&arena](const Node& node, const Node&) {
    const Arena::Origin origin(arena, node.name, [&node] { return Describe(node); });
    return SafeSoftmax(node);
  };
  return Rewriter(arena, hook).Run(roots);
}

}  // namespace onnxgrad
