// The faults of OpenVINO's CPU plugin.

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "ir/rewrite.h"
#include "passes/fold_transposes.h"
#include "targets/runtimes/faults.h"

namespace onnxgrad {
namespace {

// A frozen layer's forward and backward pass read its weight in opposite ways.
Values MoveSquareWeightsLeft(Arena& arena, const Model& model, int /*opset*/) {
  const ValueSet variables = SetOf(ValuesOf(model.inputs));
  const auto has_square_weight = [&variables](const Node* node) {
    if (!node->Is("MatMul") && !node->Is("Gemm")) return false;
    const Value weight = node->inputs[1];
    return weight.def()->tensor != nullptr && !variables.contains(weight.def()) &&
           weight.rank() == 2 && Same(weight.dim(0), weight.dim(1));
  };
  if (std::ranges::none_of(AllNodes(model.roots()), has_square_weight)) return model.roots();
  absl::flat_hash_map<const ValueDef*, bool> first_reads;  // Whether they transpose the weight.
  const auto hook = [&](const Node& node, const Node&) -> std::optional<Values> {
    if (!has_square_weight(&node)) return std::nullopt;
    const NodeView n = View(node);
    const Value weight = n.x(1);
    const bool transposes = n.Int("transB") != 0;
    const bool is_as_first =
        first_reads.try_emplace(weight.def(), transposes).first->second == transposes;
    if (is_as_first || !node.Is("Gemm") || n.x(2)) return std::nullopt;
    const Arena::Origin origin(node);
    return Values{Transpose(TransposedGemm(n), {1, 0})};
  };
  return Rewriter(arena, hook).Run(model.roots());
}

}  // namespace

Runtime OpenVino() {
  return {"OpenVINO",
          {{.versions = "2026.5",
            .fault = "a square constant that products read both ways is taken for its transpose",
            .form = "the later products, with the constant as their left operand",
            .test = "test_runtimes.py:test_results_match_onnxruntime",
            .destinations = kOtherRuntimes,
            .last = MoveSquareWeightsLeft},
           {.versions = "2026.5",
            .fault = "Gather passes over an index out of range, and GatherElements and "
                     "ScatterElements may then leave all outputs unwritten",
            .form = "clamped indices for those two, and a loss of NaN",
            .test = "test_runtimes.py:test_the_guards_hold"}}};
}

}  // namespace onnxgrad
