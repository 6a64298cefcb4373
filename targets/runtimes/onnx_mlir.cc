// What the ONNX-MLIR compiler lacks, by its own list of supported operators.

#include <algorithm>
#include <utility>

#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "ir/rewrite.h"
#include "targets/runtimes/faults.h"

namespace onnxgrad {
namespace {

// Without `allowzero`, a Reshape cannot give a size of 0.
bool HasPlainShape(Value value) {
  const std::optional<Ints> dims = StaticDims(value.type().shape);
  return IsTensor(value.type()) && dims && std::ranges::count(*dims, 0) == 0;
}

std::optional<Values> ReductionKeepingAxes(const NodeView& n) {
  std::optional<Ints> axes = n.x(1) ? n.x(1).constant_ints() : Ints();
  if (!axes || (axes->empty() && n.Int("noop_with_empty_axes") != 0)) return std::nullopt;
  if (!axes->empty() && n.Int("keepdims", 1) != 0) return std::nullopt;
  const Value x = n.x().rank() == 0 ? Flat(n.x()) : n.x();
  if (axes->empty()) axes = AxisRange(0, x.rank());
  return Values{ReshapeLike(Op(n.op_type(), {x, *axes}), n.y())};
}

Values SplitBySlices(const NodeView& n) {
  const int64_t axis = n.x().axis(n.Int("axis"));
  Values parts;
  int64_t start = 0;
  for (const Value part : n.outputs()) {
    const int64_t end = start + part.dim(axis).constant().value_or(0);
    parts.push_back(Slice(n.x(), axis, std::exchange(start, end), end));
  }
  return parts;
}

// Only the third axis and later ones are listed.
std::optional<Values> LogSoftmaxOnLateAxis(const NodeView& n) {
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
  if (node.op_type.starts_with("Reduce")) return ReductionKeepingAxes(n);
  if (node.Is("Split")) return SplitBySlices(n);
  if (node.Is("LogSoftmax")) return LogSoftmaxOnLateAxis(n);
  if (node.Is("IsNaN") && opset < 20) return Values{Not(Equal(n.x(), n.x()))};
  return std::nullopt;
}

// Casts from bool and integers stay: the replacement would be a Where, which is ten times slower on
// onnxruntime.
Values UseStaticForms(Arena& arena, const Model& model, int opset) {
  const auto is_static = [](const Port& port) { return StaticDims(port.type.shape).has_value(); };
  if (!std::ranges::all_of(model.inputs, is_static)) return model.roots();
  const auto hook = [opset](const Node& node, const Node&) {
    const Arena::Origin origin(node);
    return StaticForm(node, opset);
  };
  return Rewriter(arena, hook).Run(model.roots());
}

}  // namespace

Runtime OnnxMlir() {
  return {"ONNX-MLIR",
          {{.versions = "commit 0205281",
            .fault = "Squeeze, Unsqueeze, Split, `allowzero`, reductions that drop their axes and "
                     "a few other forms are not listed",
            .form = "Reshape, Slice and reductions that keep their axes, once all dims are numbers",
            .test = "test_runtimes.py:test_only_what_onnx_mlir_lists",
            .destinations = kOtherRuntimes,
            .last = UseStaticForms}}};
}

}  // namespace onnxgrad
