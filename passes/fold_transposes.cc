#include "passes/fold_transposes.h"

#include "blocks/indexing.h"
#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

// The matrix of which `value` is the transpose, if any.
Value Untransposed(Value value) {
  const Node* node = ProducerIf(SkipCopies(value), "Transpose");
  if (node == nullptr || !value.has_rank() || value.rank() != 2) return {};
  return View(*node).IntList("perm", {1, 0}) == Ints{1, 0} ? node->inputs[0] : Value();
}

Value FoldIntoGemm(const NodeView& n) {
  Operands inputs(n.inputs().begin(), n.inputs().end());
  Attributes attributes = n.attributes();
  bool changed = false;
  for (const size_t i : {0, 1}) {
    const Value matrix = Untransposed(n.x(i));
    if (!matrix) continue;
    const char* flag = i == 0 ? "transA" : "transB";
    inputs[i] = matrix;
    attributes.insert_or_assign(flag, n.Int(flag) == 0);
    changed = true;
  }
  return changed ? Op("Gemm", inputs, attributes) : Value();
}

Value FoldIntoMatMul(const NodeView& n) {
  const Value x = n.x();
  const Value weight = Untransposed(n.x(1));
  if (!weight || !IsFloat(x.dtype()) || !x.has_rank() || x.rank() < 2) return {};
  const Value product = Op("Gemm", {Rows(x), weight}, {{"transB", 1}});
  return Reshape(product, {ShapeOf(x, 0, x.rank() - 1), SizeOf(weight, 0)});
}

// A runtime would fold the Transpose of a tied embedding into a second copy of it.
Value FoldIntoGather(const NodeView& n) {
  const Value table = Untransposed(n.x());
  if (!table || table.def()->tensor == nullptr || n.x().axis(n.Int("axis")) != 0 ||
      !n.x(1).has_rank())
    return {};
  return MoveAxis(Gather(table, n.x(1), 1), 0, -1);
}

Value FoldIntoProducer(const NodeView& n) {
  const Node* gemm = ProducerIf(SkipCopies(Untransposed(n.y())), "Gemm");
  if (gemm == nullptr || !gemm->generated || View(*gemm).x(2)) return {};
  return TransposedGemm(View(*gemm));
}

}  // namespace

Value TransposedGemm(const NodeView& product) {
  return Op("Gemm", {product.x(1), product.x(0)},
            {{"transA", product.Int("transB") == 0},
             {"transB", product.Int("transA") == 0},
             {"alpha", product.Float("alpha", 1)}});
}

Values FoldTransposes(Arena& arena, const Values& roots, size_t first_id) {
  const auto hook = [](const Node& node, const Node&) -> std::optional<Values> {
    const auto fold = node.Is("Gemm")        ? FoldIntoGemm
                      : node.Is("MatMul")    ? FoldIntoMatMul
                      : node.Is("Gather")    ? FoldIntoGather
                      : node.Is("Transpose") ? FoldIntoProducer
                                             : nullptr;
    if (fold == nullptr) return std::nullopt;
    const Arena::Origin origin(node);
    const Value folded = fold(View(node));
    return folded ? std::optional(Values{folded}) : std::nullopt;
  };
  return Rewriter(arena, hook).Run(roots, first_id);
}

}  // namespace onnxgrad
