#include "passes/eval_mode.h"

#include "blocks/indexing.h"
#include "ir/rewrite.h"
#include "passes/expand.h"

namespace onnxgrad {
namespace {

Values Run(Arena& arena, const Values& roots, size_t first_id) {
  const auto hook = [&arena](const Node& node, const Node&) -> std::optional<Values> {
    const NodeView n = View(node);
    if (node.call) {
      const size_t first_new = arena.node_count();
      return Run(arena, ExpandNode(node), first_new);
    }
    const Arena::Origin origin(arena, node.name, [&node] { return Describe(node); });
    if (node.Is("Dropout"))
      return Values{n.x(), Full(n.builder(), {ShapeOf(n.x())}, 1, DType::kBool)};
    if (!node.Is("BatchNormalization") || n.Int("training_mode") == 0) return std::nullopt;
    Attributes attributes = node.attributes;
    attributes.erase("training_mode");
    return Values{Op(node.op_type, {node.inputs.begin(), node.inputs.end()}, attributes), n.x(3),
                  n.x(4)};
  };
  return Rewriter(arena, hook).Run(roots, first_id);
}

}  // namespace

Values ToEvalMode(Arena& arena, const Values& roots) { return Run(arena, roots, 0); }

}  // namespace onnxgrad
