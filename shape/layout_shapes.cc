// Shapes of the operators that move, select and create elements.

#include <algorithm>
#include <numeric>

#include "base/dim.h"
#include "base/dtype.h"
#include "shape/rules.h"

namespace onnxgrad {
namespace {

// What the elements of `sizes` leave for the one that is -1.
Dim Remainder(Shape input, const Shape& sizes) {
  Dim divisor = 1;
  for (const Dim& size : sizes) {
    const auto twin = std::ranges::find_if(input, [&](const Dim& dim) { return Same(dim, size); });
    if (twin != input.end()) {
      input.erase(twin);
    } else if (!size.Is(-1)) {
      divisor = divisor * size;
    }
  }
  return FloorDiv(Product(input), divisor);
}

// Whether the counts of elements differ, unless a symbolic dim that both shapes have is 0.
bool CountsDiffer(Shape a, Shape b) {
  for (Dim& dim : a) {
    const auto twin = std::ranges::find_if(b, [&](const Dim& other) { return Same(dim, other); });
    if (!dim.constant() && twin != b.end()) dim = *twin = 1;
  }
  return StaticDims(a) && StaticDims(b) && Differ(Product(a), Product(b));
}

void ReshapeShape(Inference& n) {
  std::optional<Shape>& shape = n.out().shape = n.Elements(1);
  if (!shape) return;
  const Shape asked = *shape;
  for (int64_t axis = 0; axis < std::ssize(asked); ++axis) {
    if (asked[axis].Is(0) && n.Int("allowzero") == 0) (*shape)[axis] = n.x().dim(axis);
  }
  const auto open = std::ranges::find_if(*shape, [](const Dim& dim) { return dim.Is(-1); });
  if (open != shape->end()) *open = n.x().has_rank() ? Remainder(n.x().shape(), *shape) : Dim();
  if (n.x().has_rank() && CountsDiffer(n.x().shape(), *shape)) {
    n.Fail(Text(Describe(n.x()), " cannot take the shape ", asked, " that ", Describe(n.x(1)),
                " holds: the counts of elements differ. If the export fixed a size that `--dim` "
                "contradicts, export again with that axis dynamic."));
  }
}

void ExpandShape(Inference& n) {
  const std::optional<Shape> sizes = n.Elements(1);
  if (!sizes || !n.HasRanks(1)) return;
  ValueDef target{.type = TensorType(n.x().dtype(), sizes), .name = n.x(1).def()->name};
  n.out().shape = n.Broadcast({n.x(), Value(n.builder().arena(), &target)});
}

void FlattenShape(Inference& n) {
  n.out().shape.emplace(2);
  if (!n.HasRanks(1)) return;
  const std::span<const Dim> dims = n.x().shape();
  const int64_t axis =
      n.Int("axis", 1) == n.x().rank() ? n.x().rank() : n.x().axis(n.Int("axis", 1));
  n.out().shape = {Product(dims.first(axis)), Product(dims.subspan(axis))};
}

void SqueezeShape(Inference& n) {
  const std::optional<Shape> listed = n.x(1) ? n.Elements(1) : Shape();
  if (!listed || !n.HasRanks(1)) return;
  const std::optional<Ints> given = StaticDims(listed);
  if (!given) {
    if (std::ssize(*listed) <= n.x().rank()) n.out().shape.emplace(n.x().rank() - listed->size());
    return;
  }
  const Ints axes = n.Axes(*given, n.x().rank());
  Shape shape;
  for (int64_t axis = 0; axis < n.x().rank(); ++axis) {
    const Dim dim = n.x().dim(axis);
    if (axes.empty() && !dim.Is(1) && !Differ(dim, 1)) return;  // The rank varies.
    if (axes.empty() ? !dim.Is(1) : std::ranges::count(axes, axis) == 0) {
      shape.push_back(dim);
    } else if (Differ(dim, 1)) {
      n.Fail(Text("axis ", axis, " of ", Describe(n.x()), " is not of size 1"));
    }
  }
  n.out().shape = shape;
}

void UnsqueezeShape(Inference& n) {
  const std::optional<Shape> listed = n.Elements(1);
  if (!listed || !n.HasRanks(1)) return;
  const int64_t rank = n.x().rank() + std::ssize(*listed);
  Shape& shape = n.out().shape.emplace(rank);
  const std::optional<Ints> given = StaticDims(listed);
  if (!given) return;
  const Ints axes = n.Axes(*given, rank);
  for (int64_t axis = 0, next = 0; axis < rank; ++axis) {
    shape[axis] = std::ranges::count(axes, axis) > 0 ? 1 : n.x().dim(next++);
  }
}

void TransposeShape(Inference& n) {
  if (!n.HasRanks(1)) return;
  Shape& shape = n.out().shape.emplace(n.x().shape().rbegin(), n.x().shape().rend());
  if (!n.has("perm")) return;
  if (n.Axes(n.IntList("perm"), n.x().rank()) != n.IntList("perm") ||
      n.IntList("perm").size() != shape.size()) {
    return n.Fail(Text(n.IntList("perm"), " is no permutation of the axes of ", Describe(n.x())));
  }
  std::ranges::transform(n.IntList("perm"), shape.begin(), [&](int64_t i) { return n.x().dim(i); });
}

void ConcatShape(Inference& n) {
  const auto ranked = std::ranges::find_if(n.inputs(), &Value::has_rank);
  if (ranked == n.inputs().end()) return;
  const Value first = *ranked;
  const int64_t axis = first.axis(n.Int("axis"));
  if (n.failed()) return;
  Shape& shape = n.out().shape.emplace(first.shape());
  Values sources(shape.size(), first);
  shape[axis] = 0;
  for (const Value part : n.inputs()) {
    if (part.has_rank() && part.rank() != first.rank()) {
      return n.Fail(Text(Describe(first), " and ", Describe(part), " must have the same rank"));
    }
    for (int64_t i = 0; i < first.rank(); ++i) {
      shape[i] = i == axis ? shape[i] + part.dim(i) : n.Match({sources[i], i}, {part, i});
      if (Same(shape[i], part.dim(i))) sources[i] = part;
    }
  }
}

void SplitShape(Inference& n) {
  const auto count = std::ssize(n.types());
  if (n.has("num_outputs") && n.Int("num_outputs") != count) {
    return n.Fail("num_outputs is not the number of its outputs");
  }
  if (!n.HasRanks(1, 1)) return;
  const int64_t axis = n.x().axis(n.Int("axis"));
  const Dim total = n.x().dim(axis);
  // Sizes that are not given are equal, except for the last, which takes what remains.
  Shape sizes(count, CeilDiv(total, count));
  sizes.back() = total - sizes.back() * (count - 1);
  if (n.x(1)) sizes = n.Elements(1).value_or(Shape(count));
  if (std::ssize(sizes) != count ||
      Differ(std::reduce(sizes.begin(), sizes.end(), Dim(0)), total)) {
    return n.Fail(Text("the sizes ", sizes, " do not divide axis ", axis, " of ", Describe(n.x()),
                       " into ", Count(count, "output")));
  }
  for (int64_t i = 0; i < count; ++i) n.out(i).shape.emplace(n.x().shape())[axis] = sizes[i];
}

// The axes that input `index` lists, or the first `count`. Nothing if only the runtime knows them.
std::optional<Ints> ListedAxes(Inference& n, size_t index, int64_t count) {
  std::optional<Ints> axes = n.x(index) ? n.x(index).constant_ints() : Ints(count);
  if (!axes) return std::nullopt;
  if (!n.x(index)) std::iota(axes->begin(), axes->end(), 0);
  return n.Axes(*axes, n.x().rank());
}

void SliceShape(Inference& n) {
  if (!n.HasRanks(1)) return;
  n.out().shape.emplace(n.x().rank());
  const std::optional<Shape> starts = n.Elements(1);
  const std::optional<Shape> ends = n.Elements(2);
  if (!starts || !ends) return;
  const std::optional<Ints> axes = ListedAxes(n, 3, std::ssize(*starts));
  const std::optional<Shape> steps = n.x(4) ? n.Elements(4) : Shape(starts->size(), 1);
  if (!axes || !steps || n.failed()) return;
  if (starts->size() != axes->size() || ends->size() != axes->size() ||
      steps->size() != axes->size()) {
    return n.Fail("its starts, ends, axes and steps must have the same length");
  }
  Shape& shape = n.out().shape.emplace(n.x().shape());
  for (size_t i = 0; i < axes->size(); ++i) {
    const std::optional<int64_t> step = (*steps)[i].constant();
    if (step == 0) return n.Fail("a step is 0");
    Dim& dim = shape[(*axes)[i]];
    dim = step ? SliceAxis(dim, (*starts)[i], (*ends)[i], *step, n.options().int_max).count : Dim();
  }
}

void PadShape(Inference& n) {
  if (!n.HasRanks(1)) return;
  n.out().shape.emplace(n.x().rank());
  const std::optional<Shape> pads = n.Elements(1);
  const std::optional<Ints> axes = ListedAxes(n, 3, n.x().rank());
  if (!pads || !axes || n.failed()) return;
  if (pads->size() != 2 * axes->size()) {
    return n.Fail(
        Text(Describe(n.x(1)), " must hold two amounts for each axis of ", Describe(n.x())));
  }
  Shape& shape = n.out().shape.emplace(n.x().shape());
  for (size_t i = 0; i < axes->size(); ++i) {
    shape[(*axes)[i]] = shape[(*axes)[i]] + (*pads)[i] + (*pads)[i + axes->size()];
  }
}

void TileShape(Inference& n) {
  if (!n.HasRanks(1)) return;
  Shape& shape = n.out().shape.emplace(n.Elements(1).value_or(Shape(n.x().rank())));
  if (std::ssize(shape) != n.x().rank()) {
    return n.Fail(Text(Describe(n.x(1)), " must hold a count for each axis of ", Describe(n.x())));
  }
  for (int64_t axis = 0; axis < n.x().rank(); ++axis) shape[axis] = shape[axis] * n.x().dim(axis);
}

void GatherShape(Inference& n) {
  if (!n.HasRanks(1, 1) || !n.HasRanks(2)) return;
  Shape& shape = n.out().shape.emplace(n.x().shape());
  const auto at = shape.erase(shape.begin() + n.x().axis(n.Int("axis")));
  shape.insert(at, n.x(1).shape().begin(), n.x(1).shape().end());
}

// For the operators whose inputs all have one rank.
void RequireElementwiseIndices(Inference& n) {
  if (!n.HasRanks(n.inputs().size(), 1)) return;
  n.x().axis(n.Int("axis"));
  for (const Value input : n.inputs()) {
    if (input.rank() == n.x().rank()) continue;
    n.Fail(Text(Describe(n.x()), " and ", Describe(input), " must have the same rank"));
  }
}

Dim SoleElement(Inference& n, size_t index) {
  const std::optional<Shape> elements = n.Elements(index);
  return elements && elements->size() == 1 ? elements->front() : Dim();
}

void RangeShape(Inference& n) {
  const Dim span = SoleElement(n, 1) - SoleElement(n, 0);
  const Dim step = SoleElement(n, 2);
  if (step.Is(0)) return n.Fail("its step is 0");
  const Dim count = AtMost(0, step)   ? CeilDiv(span, step)
                    : AtMost(step, 0) ? CeilDiv(0 - span, 0 - step)
                                      : Dim();
  n.out().shape = Shape{MaxDim(count, 0)};
}

void ShapeShape(Inference& n) {
  Dim count;
  if (n.x().has_rank()) {
    const int64_t rank = n.x().rank();
    count = SliceAxis(rank, n.Int("start"), n.Int("end", rank), 1, n.options().int_max).count;
  }
  n.out() = TensorType(DType::kInt64, Shape{count});
}

void ConstantOfShapeShape(Inference& n) {
  n.out() = TensorType(DType::kFloat32, n.Elements(0));
  if (!n.has("value")) return;
  const Tensor& fill = *std::get<TensorPtr>(n.attributes().at("value").content);
  if (ElementCount(fill.dims) != 1) n.Fail("its value must hold one element");
  n.out().dtype = fill.dtype;
}

void TopKShape(Inference& n) {
  if (n.HasRanks(1, 1)) {
    n.out().shape.emplace(n.x().shape())[n.x().axis(n.Int("axis", -1))] = SoleElement(n, 1);
  }
  n.out(1) = TensorType(DType::kInt64, n.out().shape);
}

void OneHotShape(Inference& n) {
  n.out().dtype = n.x(2).dtype();
  if (!n.HasRanks(1)) return;
  Shape& shape = n.out().shape.emplace(n.x().shape());
  for (const int64_t axis : n.Axes({n.Int("axis", -1)}, n.x().rank() + 1)) {
    shape.insert(shape.begin() + axis, SoleElement(n, 1));
  }
}

// A bound as an index into the axis, clamped to [lowest, highest].
Dim SliceBound(const Dim& bound, const Dim& size, const Dim& lowest, const Dim& highest,
               int64_t int_max) {
  if (AtMost(int_max, bound)) return highest;
  if (bound.constant() && AtMost(bound, 0 - Dim(int_max))) return lowest;
  if (AtMost(0, bound)) return MinDim(bound, highest);
  // As in x[-n:], which no exporter writes for an n that may be 0.
  return AtMost(bound, 0) ? MaxDim(bound + size, lowest) : Dim();
}

}  // namespace

SliceExtent SliceAxis(const Dim& size, const Dim& start, const Dim& end, int64_t step,
                      int64_t int_max) {
  const Dim length = AsSize(size);
  if (step > 0) {
    const Dim first = SliceBound(start, length, 0, length, int_max);
    const Dim stop = SliceBound(end, length, 0, length, int_max);
    if (first.Is(0)) return {first, CeilDiv(stop, step)};
    // Clamping the start matters only if nothing is taken, and this form stays simpler.
    const Dim span = stop - (AtMost(0, start) ? start : first);
    return {first, MaxDim(CeilDiv(span, step), 0)};
  }
  const Dim last = length - 1;
  const Dim first = start.Is(-1) ? last : SliceBound(start, length, 0, last, int_max);
  // Runtimes disagree on what a huge end means when stepping backwards.
  const Dim stop = AtMost(int_max, end) ? Dim() : SliceBound(end, length, -1, last, int_max);
  return {first, MaxDim(CeilDiv(first - stop, 0 - Dim(step)), 0)};
}

void AddLayoutShapes(ShapeRules& rules) {
  rules["Reshape"] = ReshapeShape;
  rules["Expand"] = ExpandShape;
  rules["Flatten"] = FlattenShape;
  rules["Squeeze"] = SqueezeShape;
  rules["Unsqueeze"] = UnsqueezeShape;
  rules["Transpose"] = TransposeShape;
  rules["Concat"] = ConcatShape;
  rules["Split"] = SplitShape;
  rules["Slice"] = SliceShape;
  rules["Pad"] = PadShape;
  rules["Tile"] = TileShape;
  rules["Gather"] = GatherShape;
  rules["GatherElements"] = [](Inference& n) {
    RequireElementwiseIndices(n);
    n.out().shape = n.x(1).type().shape;
  };
  rules["ScatterElements"] = [](Inference& n) {
    RequireElementwiseIndices(n);
    n.out().shape = n.x().type().shape;
  };
  rules["Range"] = RangeShape;
  rules["Shape"] = ShapeShape;
  rules["Size"] = [](Inference& n) { n.out() = TensorType(DType::kInt64, Shape()); };
  rules["ConstantOfShape"] = ConstantOfShapeShape;
  rules["TopK"] = TopKShape;
  rules["OneHot"] = OneHotShape;
}

}  // namespace onnxgrad
