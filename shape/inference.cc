#include "shape/inference.h"

#include <algorithm>

#include "base/dim.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "shape/ml_domain.h"
#include "shape/rules.h"

namespace onnxgrad {
namespace {

ShapeRule FindRule(const Node& node) {
  static const ShapeRules& rules = *[] {
    auto* all = new ShapeRules;
    AddMathShapes(*all);
    AddLayoutShapes(*all);
    AddWindowShapes(*all);
    AddControlFlowShapes(*all);
    return all;
  }();
  static const ShapeRules& ml_rules = *[] {
    auto* all = new ShapeRules;
    AddMlShapes(*all);
    return all;
  }();
  if (!node.domain.empty() && node.domain != kMlDomain) return nullptr;
  const ShapeRules& table = node.domain.empty() ? rules : ml_rules;
  const auto found = table.find(node.op_type);
  return found == table.end() ? nullptr : found->second;
}

// One step back along the way by which `size` reached a place. An axis of -1 means that the value
// holds the size as an element.
std::optional<Place> Earlier(const Place& place, const Dim& size) {
  const Node& node = *Producer(place.value);
  Values inputs = node.inputs;
  const bool is_columns = place.axis >= 0 && place.axis == place.value.rank() - 1;
  if (is_columns && (node.Is("MatMul") || node.Is("Gemm"))) std::swap(inputs[0], inputs[1]);
  if (place.axis == 1 && node.Is("Conv")) return Place{inputs[1], 0};
  for (const Value input : inputs) {
    if (place.axis < 0 || !input.has_rank()) continue;
    const int64_t aligned = place.axis + input.rank() - place.value.rank();
    if (aligned >= 0 && Same(input.dim(aligned), size)) return Place{input, aligned};
    if (!is_columns || !node.Is("Gemm") || !Same(input.dim(0), size)) continue;
    return Place{input, 0};
  }
  for (const Value input : inputs) {
    for (int64_t axis = 0; input.has_rank() && axis < input.rank(); ++axis) {
      if (Same(input.dim(axis), size)) return Place{input, axis};
    }
    const auto is_size = [&](const Element& element) { return Same(element.integer, size); };
    if (input && input.def()->contents && std::ranges::any_of(*input.def()->contents, is_size)) {
      return Place{input, -1};
    }
  }
  return std::nullopt;
}

std::string Source(Place place) {
  const Dim size = place.value.dim(place.axis);
  while (Producer(place.value) != nullptr) {
    const std::optional<Place> earlier = Earlier(place, size);
    if (!earlier) return Text(size, " is computed by ", Describe(*Producer(place.value)));
    place = *earlier;
  }
  const char* kind = place.value.def()->tensor == nullptr ? "input "
                     : IsFloat(place.value.dtype())       ? "weight "
                                                          : "constant ";
  return Text(size, " comes from ", place.axis < 0 ? "" : Text("axis ", place.axis, " of "), "the ",
              kind, Describe(place.value));
}

}  // namespace

Inference::Inference(Arena& arena, const Node& node, size_t output_count)
    : NodeView(&arena, &node),
      types_(output_count, TensorType(x().dtype(), std::nullopt)),
      faults_before_(arena.faults().size()) {}

bool Inference::failed() const { return builder().arena()->faults().size() > faults_before_; }

const ShapeOptions& Inference::options() const { return builder().arena()->shape_options(); }

bool Inference::HasRanks(size_t count, int64_t least) {
  for (size_t i = 0; i < count; ++i) {
    if (!x(i).has_rank()) return false;
    if (x(i).rank() < least) Fail(Text(Describe(x(i)), " must have a rank of at least ", least));
  }
  return !failed();
}

std::optional<Shape> Inference::Elements(size_t index) const {
  if (const std::optional<Contents>& contents = BakeContents(x(index))) {
    Shape elements;
    for (const Element& element : *contents) elements.push_back(element.integer);
    return elements;
  }
  const std::optional<Ints> dims = StaticDims(x(index).type().shape);
  const std::optional<int64_t> count = dims ? ElementCount(*dims) : std::nullopt;
  if (!count || *count > kMaxTrackedElements) return std::nullopt;
  return Shape(*count);
}

Ints Inference::Axes(const Ints& axes, int64_t rank) {
  Ints normalized;
  for (const int64_t axis : axes) {
    if (axis < -rank || axis >= rank) {
      Fail(Text("axis ", axis, " is out of range for rank ", rank));
    } else if (std::ranges::count(normalized, (axis + rank) % rank) > 0) {
      Fail(Text("axis ", axis, " is given twice"));
    } else {
      normalized.push_back((axis + rank) % rank);
    }
  }
  return normalized;
}

void Inference::Conflict(const Place& a, const Place& b, const char* requirement) {
  const Place p = {a.value, a.value.axis(a.axis)};
  const Place q = {b.value, b.value.axis(b.axis)};
  Fail(Text("axis ", p.axis, " of ", Describe(p.value), " and axis ", q.axis, " of ",
            Describe(q.value), " must ", requirement, ". The size ", Source(p), "; the size ",
            Source(q), ". Correct one of the two, or the `--dim` that pins it."));
}

Dim Inference::Match(const Place& a, const Place& b) {
  const Dim p = a.value.dim(a.axis);
  const Dim q = b.value.dim(b.axis);
  if (Differ(p, q)) Conflict(a, b, "be equal");
  const bool simpler =
      q.constant() || (IsResolved(q) && !IsResolved(p)) || (IsPolynomial(q) && !IsPolynomial(p));
  return simpler ? q : p;
}

std::optional<Shape> Inference::Broadcast(const Values& values, int64_t skipped) {
  if (!std::ranges::all_of(values, &Value::has_rank)) return std::nullopt;
  Shape reversed;
  Values sources;
  for (const Value value : values) {
    for (int64_t i = 0; i + skipped < value.rank(); ++i) {
      const int64_t axis = -1 - skipped - i;
      const Dim dim = value.dim(axis);
      if (i == std::ssize(reversed)) {
        reversed.emplace_back(1);
        sources.push_back(value);
      }
      Dim& size = reversed[i];
      if (Differ(size, 1) && Differ(dim, 1) && Differ(size, dim)) {
        Conflict({sources[i], axis}, {value, axis}, "be equal or 1, to broadcast");
        return std::nullopt;
      }
      const bool merge = options().auto_merge && !size.constant() && !dim.constant();
      size = merge ? (IsResolved(size) ? size : dim) : BroadcastDim(size, dim);
      if (Same(size, dim)) sources[i] = value;
    }
  }
  return Shape(reversed.rbegin(), reversed.rend());
}

void Inference::RequireBroadcastsTo(Value operand, const Shape& shape) {
  if (!operand.has_rank()) return;
  bool fits = operand.rank() <= std::ssize(shape);
  for (int64_t i = 1; fits && i <= operand.rank(); ++i) {
    fits = !Differ(operand.dim(-i), 1) || !Differ(operand.dim(-i), shape[shape.size() - i]);
  }
  if (!fits) Fail(Text(Describe(operand), " does not broadcast to the shape ", shape));
}

bool HasShapeRule(const Node& node) { return FindRule(node) != nullptr; }

std::vector<Type> InferTypes(Arena& arena, const Node& node, size_t output_count) {
  Inference n(arena, node, output_count);
  const ShapeRule rule = FindRule(node);
  (rule == nullptr ? InferWithOnnx : rule)(n);
  for (const Type& type : n.types()) {
    if (!type.shape || n.failed()) continue;
    const auto is_negative = [](const Dim& dim) { return dim.constant().value_or(0) < 0; };
    if (std::ssize(*type.shape) > kMaxRank || std::ranges::any_of(*type.shape, is_negative)) {
      n.Fail(Text("its input ", Describe(n.x()), " gives the impossible shape ", *type.shape));
    }
  }
  return std::move(n.types());
}

}  // namespace onnxgrad
