#include "passes/static_forms.h"

#include <algorithm>
#include <utility>

#include "blocks/indexing.h"
#include "ir/dim.h"
#include "ir/dtype.h"
#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

// Without `allowzero`, a Reshape cannot give a size of 0.
bool HasPlainShape(Value value) {
  const std::optional<Ints> dims = StaticDims(value.type().shape);
  return IsTensor(value.type()) && dims && std::ranges::count(*dims, 0) == 0;
}

// A reduction over named axes that keeps them.
std::optional<Values> OfReduction(const NodeView& n) {
  std::optional<Ints> axes = n.x(1) ? n.x(1).constant_ints() : Ints();
  if (!axes || (axes->empty() && n.Int("noop_with_empty_axes") != 0)) return std::nullopt;
  if (!axes->empty() && n.Int("keepdims", 1) != 0) return std::nullopt;
  const Value x = n.x().rank() == 0 ? Flat(n.x()) : n.x();
  if (axes->empty()) axes = AxisRange(0, x.rank());
  return Values{ReshapeLike(Op(n.op_type(), {x, *axes}), n.y())};
}

Values OfSplit(const NodeView& n) {
  const int64_t axis = n.x().axis(n.Int("axis"));
  Values parts;
  int64_t start = 0;
  for (const Value part : n.outputs()) {
    const int64_t end = start + part.dim(axis).constant().value_or(0);
    parts.push_back(Slice(n.x(), axis, std::exchange(start, end), end));
  }
  return parts;
}

// Along the third axis or a later one.
std::optional<Values> OfLogSoftmax(const NodeView& n) {
  constexpr int64_t kFirstAxis = 2;
  const int64_t axis = n.x().axis(n.Int("axis", -1));
  if (n.Int("axis", -1) >= kFirstAxis) return std::nullopt;
  const Value x =
      Reshape(n.x(), {Ints(std::max<int64_t>(kFirstAxis - axis, 0), 1), ShapeOf(n.x())});
  return Values{ReshapeLike(Op("LogSoftmax", {x}, {{"axis", std::max(axis, kFirstAxis)}}), n.y())};
}

std::optional<Values> StaticForm(const Node& node, int opset) {
  const NodeView n = View(node);
  if (!node.domain.empty() || !HasPlainShape(n.x()) ||
      !std::ranges::all_of(node.outputs, HasPlainShape)) {
    return std::nullopt;
  }
  if (node.Is("Squeeze") || node.Is("Unsqueeze") || (node.Is("Reshape") && n.has("allowzero"))) {
    return Values{ReshapeLike(n.x(), n.y())};
  }
  if (node.op_type.starts_with("Reduce")) return OfReduction(n);
  if (node.Is("Split")) return OfSplit(n);
  if (node.Is("LogSoftmax")) return OfLogSoftmax(n);
  if (node.Is("IsNaN") && opset < 20) return Values{Not(Equal(n.x(), n.x()))};
  return std::nullopt;
}

}  // namespace

Values UseStaticForms(Arena& arena, const Values& roots, int opset) {
  const auto hook = [&](const Node& node, const Node&) {
    const Arena::Origin origin(arena, node.name, [&node] { return Describe(node); });
    return StaticForm(node, opset);
  };
  return Rewriter(arena, hook).Run(roots);
}

}  // namespace onnxgrad
