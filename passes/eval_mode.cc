#include "passes/eval_mode.h"

#include "blocks/indexing.h"
#include "ir/rewrite.h"
#include "onnx_io/expand.h"

namespace onnxgrad {
namespace {

Values Run(Arena& arena, const Values& roots, size_t first_id, bool keeps_dropout) {
  const auto hook = [&](const Node& node, const Node&) -> std::optional<Values> {
    const NodeView n = View(node);
    if (node.call) {
      const size_t first_new = arena.node_count();
      return Run(arena, ExpandNode(node), first_new, keeps_dropout);
    }
    const Arena::Origin origin(node);
    if (node.Is("Dropout")) {
      Node idle = node;
      idle.inputs = {n.x(), n.x(1), Value()};
      const Value y = keeps_dropout ? arena.NewNode(idle, {n.y().type()})->outputs[0] : n.x();
      return Values{y, Full(n.builder(), {ShapeOf(n.x())}, 1, DType::kBool)};
    }
    if (!node.Is("BatchNormalization") || n.Int("training_mode") == 0) return std::nullopt;
    Attributes attributes = node.attributes;
    attributes.insert_or_assign("training_mode", 0);
    return Values{Op(node.op_type, {node.inputs.begin(), node.inputs.end()}, attributes), n.x(3),
                  n.x(4)};
  };
  return Rewriter(arena, hook).Run(roots, first_id);
}

}  // namespace

Values ToEvalMode(Arena& arena, const Values& roots, bool keeps_dropout) {
  return Run(arena, roots, 0, keeps_dropout);
}

}  // namespace onnxgrad
