#include "targets/runtimes/explicit_padding.h"

#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "shape/window.h"

namespace onnxgrad {
namespace {

// A total padding of -1 is rounded to none at the start of the axis, so it shifts nothing.
bool KernelsMayDisagree(const Window& window) {
  for (int64_t axis = 0; axis < window.rank(); ++axis) {
    const int64_t least_reach = window.Reach(axis).constant().value_or(1);
    if (window.dilations[axis] > 1 || window.strides[axis] > least_reach + 1) return true;
  }
  return false;
}

}  // namespace

Value DisputedSamePads(const NodeView& n) {
  if (!n.String("auto_pad").starts_with("SAME") || !n.x().has_rank()) return {};
  const int64_t rank = n.x().rank();
  const std::optional<Window> window = ReadWindow(n, rank - 2, n.x(1));
  if (!window || !KernelsMayDisagree(*window)) return {};
  const Value kernel =
      n.x(1) ? ShapeOf(n.x(1), 2, rank) : n.builder().List(n.IntList("kernel_shape"));
  if (kernel.constant_ints() == Ints(rank - 2, 1)) return n.builder().List(Ints(2 * rank));
  const Value sizes = ShapeOf(n.x(), 2, rank);
  const Value last_start = (sizes - 1) / window->strides * window->strides;
  const Value total = Max(last_start + (kernel - 1) * window->dilations + 1 - sizes, 0);
  const Value before = window->auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
  return JoinSizes(n.builder(), {0, 0, before, 0, 0, total - before});
}

Value PaddedInput(const NodeView& n, Value x, Value pads) {
  const Value zero = n.op_type() == "ConvInteger" && n.x(2) ? AsScalar(n.x(2)) : Value();
  return Op("Pad", {x, pads, zero});
}

std::optional<Values> SpellOutSamePadding(const NodeView& n) {
  const Node& node = n.node();
  const Value pads = DisputedSamePads(n);
  if (!pads) return std::nullopt;
  Attributes attributes = node.attributes;
  for (const char* name : {"auto_pad", "pads", "ceil_mode"}) attributes.erase(name);
  const auto applied_to = [&](Value x) {
    Operands inputs(node.inputs.begin(), node.inputs.end());
    inputs[0] = PaddedInput(n, x, pads);
    return Op(node.op_type, inputs, attributes);
  };

  Value y = applied_to(n.x());
  if (node.Is("AveragePool") && n.Int("count_include_pad") == 0) {
    y = y / applied_to(Full(n.builder(), {1, 1, ShapeOf(n.x(), 2, n.x().rank())}, 1, y.dtype()));
  }
  return Values{WithShape(y, n.y().type().shape)};
}

std::optional<Values> SpellOutCountedPadding(const NodeView& n) {
  if (n.Int("ceil_mode") == 0 || n.Int("count_include_pad") == 0) return std::nullopt;
  const auto window = ReadWindow(n, std::ssize(n.IntList("kernel_shape")));
  if (!window || window->pads_to_same() || !n.x().has_rank()) return std::nullopt;

  Attributes attributes = n.attributes();
  for (const char* name : {"auto_pad", "pads", "count_include_pad"}) attributes.erase(name);
  const Value before = n.builder().List(window->pads_before);
  const Value padded = PadOrCrop(n.x(), 2, before, n.builder().List(window->pads_after));
  const Value starts = (ShapeOf(n.x(), 2, n.x().rank()) + before - 1) / window->strides + 1;
  const Value y = Op("Slice", {Op("AveragePool", {padded}, attributes), Ints(window->rank()),
                               starts, AxisRange(2, n.x().rank())});
  return Values{WithShape(y, n.y().type().shape)};
}

std::optional<Values> DropWindowsInPadding(const NodeView& n) {
  if (n.Int("ceil_mode") == 0) return std::nullopt;
  const auto window = ReadWindow(n, std::ssize(n.IntList("kernel_shape")));
  if (!window || window->pads_to_same()) return std::nullopt;

  Ints axes;
  for (int64_t i = 0; i < window->rank(); ++i) {
    const bool may_overhang =
        window->pads_after[i] + window->strides[i] > window->Reach(i).constant();
    if (may_overhang && !n.y().dim(i + 2).constant()) axes.push_back(i + 2);
  }
  if (axes.empty()) return std::nullopt;

  Operands counts;
  for (const int64_t axis : axes) {
    const int64_t stride = window->strides[axis - 2];
    counts.emplace_back((SizeOf(n.x(), axis) + (window->pads_before[axis - 2] + stride - 1)) /
                        stride);
  }
  // A new node, since its sizes must not pass for those of the result.
  Values outputs = n.builder().Op(n.op_type(), {n.x()}, n.attributes(), n.outputs().size());
  for (Value& output : outputs) {
    output = Op("Slice", {output, Ints(axes.size()), JoinSizes(n.builder(), counts), axes});
  }
  return outputs;
}

}  // namespace onnxgrad
