// Writes a block as a model of its own, also in opsets that are too old for artifacts: onnxblock's
// users add blocks to a model in whatever opset it was exported.

#include "blocks/indexing.h"
#include "ir/rewrite.h"
#include "ir/schema.h"
#include "onnx_io/lower.h"
#include "onnx_io/save.h"
#include "onnxgrad/blocks.h"
#include "targets/runtimes/faults.h"

namespace onnxgrad {
namespace {

// The opset in which the operator's `axes` turned from an attribute into an input, or else zero.
int AxesInputSince(const Node& node) {
  if (node.Is("ReduceSum") || node.Is("Squeeze") || node.Is("Unsqueeze")) return 13;
  return node.domain.empty() && node.op_type.starts_with("Reduce") ? 18 : 0;
}

// The node as an opset before 18 has it. Whatever else does not fit there, `Lower` refuses.
std::optional<Values> InOlderForm(Arena& arena, const Node& node, int opset) {
  const NodeView n = View(node);
  Node older = node;
  if (opset < 13 && (node.Is("Softmax") || node.Is("LogSoftmax"))) {
    // These used to flatten all axes from `axis` on, which is harmless only for the last.
    const int64_t axis = n.x().axis(n.Int("axis", -1));
    const int64_t last = n.x().rank() - 1;
    return Values{
        MoveAxis(Op(node.op_type, {MoveAxis(n.x(), axis, last)}, {{"axis", last}}), last, axis)};
  }
  if (opset < 14 && node.Is("Reshape")) {
    older.attributes.erase("allowzero");
  } else if (opset < AxesInputSince(node) && n.x(1) && n.x(1).constant_ints()) {
    older.attributes.emplace("axes", n.x(1).constant_ints().value_or(Ints()));
    older.inputs.resize(1);
  } else {
    return std::nullopt;
  }
  return arena.NewNode(std::move(older), {n.y().type()})->outputs;
}

}  // namespace

absl::StatusOr<std::string> BuildModel(const std::vector<std::pair<std::string, Type>>& inputs,
                                       const std::function<Value(const Values&)>& body, int opset) {
  std::string serialized;
  RETURN_IF_ERROR(Guarded([&]() -> absl::Status {
    if (opset < kOldestOpset || opset > NewestOpset())
      return BadOption("the opset ", opset, " is not from ", kOldestOpset, " to ", NewestOpset());
    Arena arena;
    Model model{.name = "block"};
    for (const auto& [name, type] : inputs)
      model.inputs.push_back({name, arena.NewInput(type, name), type, Role::kInput});
    Values roots = {body(ValuesOf(model.inputs))};
    RETURN_IF_ERROR(arena.faults().status());
    if (!roots[0]) return Refusal("the block returned no value.");

    roots =
        Lower(arena, roots, LoweringFor(kStockOnnxRuntime, std::max(opset, kOldestOutputOpset)));
    if (opset < kOldestOutputOpset && arena.faults().empty()) {
      const auto respell = [&](const Node& node, const Node&) {
        return InOlderForm(arena, node, opset);
      };
      roots =
          Lower(arena, Rewriter(arena, respell).Run(roots), LoweringFor(kStockOnnxRuntime, opset));
    }
    RETURN_IF_ERROR(arena.faults().status());

    model.outputs.push_back(MakePort("output", roots[0], Role::kOutput));
    SharedWeights all_inline;
    ASSIGN_OR_RETURN(const SavedModel saved,
                     SaveModel(model, {.opset = opset, .marks_nodes = true}, all_inline));
    ASSIGN_OR_RETURN(serialized, saved.content.Read());
    return absl::OkStatus();
  }));
  return serialized;
}

}  // namespace onnxgrad
