// The values of small tensors. Only outputs of a static, small shape are followed, so the work for
// a node is bounded whatever the model asks for.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/dim.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "shape/inference.h"
#include "shape/rules.h"

namespace onnxgrad {
namespace {

// Gives the element at an index of an output.
using Evaluator = std::function<Element(const NodeView& n, const Ints& index)>;

// The element of `value` at an index that is aligned at the last axis, as in a broadcast.
Element At(Value value, const Ints& index) {
  if (!value || !value.def()->contents || value.rank() > std::ssize(index)) return {};
  int64_t flat = 0;
  for (int64_t axis = -value.rank(); axis < 0; ++axis) {
    const int64_t size = value.dim(axis).constant().value_or(0);
    const int64_t position = size == 1 ? 0 : index[index.size() + axis];
    if (position < 0 || position >= size) return {};
    flat = flat * size + position;
  }
  return (*value.def()->contents)[flat];
}

Element Nth(Value value, size_t position) {
  const bool known = value && value.def()->contents && position < value.def()->contents->size();
  return known ? (*value.def()->contents)[position] : Element();
}

Element Truth(bool yes, bool no) { return {yes ? Dim(1) : no ? Dim(0) : Dim()}; }

Element Less(const Element& a, const Element& b) {
  if (a.real && b.real) return Truth(*a.real < *b.real, true);
  return Truth(AtMost(a.integer + 1, b.integer), AtMost(b.integer, a.integer));
}

Element LessOrEqual(const Element& a, const Element& b) {
  if (a.real && b.real) return Truth(*a.real <= *b.real, true);
  return Truth(AtMost(a.integer, b.integer), AtMost(b.integer + 1, a.integer));
}

Element Equals(const Element& a, const Element& b) {
  if (a.real && b.real) return Truth(*a.real == *b.real, true);
  return Truth(Same(a.integer, b.integer), Differ(a.integer, b.integer));
}

// Integer division rounds towards zero.
Dim Quotient(const Dim& a, const Dim& b) {
  const Dim floored = FloorDiv(a, b);
  if (Same(floored * b, a) || (AtMost(0, a) && AtMost(0, b))) return floored;
  return AtMost(a, 0) && AtMost(0, b) ? 0 - FloorDiv(0 - a, b) : Dim();
}

Element Converted(const Element& element, DType from, DType to) {
  if (to == DType::kBool) return {1 - Equals(element, RealElement(0, DType::kFloat64)).integer};
  if (IsFloat(to)) {
    if (const auto& whole = element.integer.constant(); whole && !element.real) {
      return RealElement(static_cast<double>(*whole), to);
    }
    // Sizes are exact in float32, but not in the shorter floats.
    return element.real ? RealElement(*element.real, to)
                        : Element{BitWidth(to) >= 32 ? element.integer : Dim()};
  }
  if (element.real) return {RealElement(std::trunc(*element.real), from).integer};
  return {element.integer};
}

// An operator on two inputs, or folded over more. Floats that are sizes use `on_integers` if
// `keeps_whole_numbers`.
Evaluator Arithmetic(Dim (*on_integers)(const Dim&, const Dim&), double (*on_reals)(double, double),
                     bool keeps_whole_numbers = true) {
  return [=](const NodeView& n, const Ints& index) {
    const DType dtype = n.y().dtype();
    Element result = At(n.x(), index);
    for (size_t i = 1; i < n.inputs().size(); ++i) {
      const Element other = Converted(At(n.x(i), index), n.x(i).dtype(), dtype);
      if (result.real && other.real) {
        result = RealElement(on_reals(*result.real, *other.real), dtype);
      } else {
        const bool whole = keeps_whole_numbers || !IsFloat(dtype);
        result = {whole ? on_integers(result.integer, other.integer) : Dim()};
      }
    }
    return result;
  };
}

Evaluator Unary(Dim (*on_integer)(const Dim&), double (*on_real)(double)) {
  return [=](const NodeView& n, const Ints& index) {
    const Element x = At(n.x(), index);
    return x.real ? RealElement(on_real(*x.real), n.y().dtype()) : Element{on_integer(x.integer)};
  };
}

Evaluator Comparison(Element (*compare)(const Element&, const Element&), bool swapped = false) {
  return [=](const NodeView& n, const Ints& index) {
    return compare(At(n.x(swapped ? 1 : 0), index), At(n.x(swapped ? 0 : 1), index));
  };
}

// A reduction of all the integers of a list.
Evaluator Total(Dim (*combine)(const Dim&, const Dim&)) {
  return [=](const NodeView& n, const Ints&) {
    if (IsFloat(n.x().dtype()) || !Product(n.y().shape()).Is(1)) return Element();
    Dim total = Nth(n.x(), 0).integer;
    for (size_t i = 1; n.x().def()->contents && i < n.x().def()->contents->size(); ++i) {
      total = combine(total, Nth(n.x(), i).integer);
    }
    return Element{total};
  };
}

Element Reshaped(const NodeView& n, const Ints& index) {
  int64_t flat = 0;
  for (int64_t axis = 0; axis < std::ssize(index); ++axis) {
    flat = flat * n.y().dim(axis).constant().value_or(0) + index[axis];
  }
  return Nth(n.x(), flat);
}

Element Concatenated(const NodeView& n, const Ints& index) {
  Ints inner = index;
  const int64_t axis = n.y().axis(n.Int("axis"));
  for (const Value part : n.inputs()) {
    const std::optional<int64_t> size = part.dim(axis).constant();
    if (!size) break;
    if (inner[axis] < *size) return At(part, inner);
    inner[axis] -= *size;
  }
  return {};
}

Element Gathered(const NodeView& n, const Ints& index) {
  const int64_t axis = n.x().axis(n.Int("axis"));
  const auto first = index.begin() + axis;
  const auto last = first + n.x(1).rank();
  const std::optional<int64_t> position = At(n.x(1), Ints(first, last)).integer.constant();
  const int64_t size = n.x().dim(axis).constant().value_or(0);
  if (!position || *position < -size || *position >= size) return {};
  Ints source(index.begin(), first);
  source.push_back(*position < 0 ? *position + size : *position);
  source.insert(source.end(), last, index.end());
  return At(n.x(), source);
}

Element Sliced(const NodeView& n, const Ints& index) {
  Ints source = index;
  const int64_t int_max = n.builder().arena()->shape_options().int_max;
  const std::optional<int64_t> count = n.x(1).dim(0).constant();
  for (int64_t i = 0; i < count.value_or(0); ++i) {
    const std::optional<int64_t> listed = n.x(3) ? Nth(n.x(3), i).integer.constant() : i;
    const std::optional<int64_t> step = n.x(4) ? Nth(n.x(4), i).integer.constant() : 1;
    if (!listed || !step) return {};
    const int64_t axis = n.x().axis(*listed);
    const Dim start =
        SliceAxis(n.x().dim(axis), Nth(n.x(1), i).integer, Nth(n.x(2), i).integer, *step, int_max)
            .start;
    source[axis] = (start + Dim(index[axis]) * *step).constant().value_or(-1);
  }
  return count ? At(n.x(), source) : Element();
}

Element Transposed(const NodeView& n, const Ints& index) {
  Ints source(index.rbegin(), index.rend());
  const Ints permutation = n.IntList("perm");
  for (size_t i = 0; i < permutation.size(); ++i) source[permutation[i]] = index[i];
  return At(n.x(), source);
}

Element Filled(const NodeView& n, const Ints& /*index*/) {
  if (!n.has("value")) return RealElement(0, DType::kFloat32);
  const auto fill = ReadElements(*std::get<TensorPtr>(n.attributes().at("value").content), 1);
  return fill.ok() && fill->size() == 1 ? fill->front() : Element();
}

Element Selected(const NodeView& n, const Ints& index) {
  const Dim condition = At(n.x(), index).integer;
  if (condition.constant()) return At(n.x(condition.Is(0) ? 2 : 1), index);
  const Element if_true = At(n.x(1), index);
  return Equals(if_true, At(n.x(2), index)).integer.Is(1) ? if_true : Element();
}

Element ShapeElement(const NodeView& n, const Ints& index) {
  const int64_t rank = n.x().rank();
  const int64_t start = std::clamp(n.Int("start"), -rank, rank);
  return {AsSize(n.x().dim((start < 0 ? start + rank : start) + index[0]))};
}

absl::flat_hash_map<std::string, Evaluator> MakeEvaluators() {
  using D = const Dim&;
  using N = const NodeView&;
  const auto add = [](D a, D b) { return a + b; };
  const auto multiply = [](D a, D b) { return a * b; };
  const auto same = [](D a) { return a; };
  const auto unknown = [](D) { return Dim(); };
  const auto cast = [](N n, const Ints& index) {
    return Converted(At(n.x(), index), n.x().dtype(), n.y().dtype());
  };
  const auto power = [](D a, D b) { return b.Is(2) ? a * a : b.Is(1) ? a : Dim(); };
  const auto modulo = [](N n, const Ints& index) {
    const Dim a = At(n.x(0), index).integer;
    const Dim b = At(n.x(1), index).integer;
    return Element{a - b * (n.Int("fmod") != 0 ? Quotient(a, b) : FloorDiv(a, b))};
  };
  return {
      {"Shape", ShapeElement},
      {"Size",
       [](N n, const Ints&) { return Element{n.x().has_rank() ? Product(n.x().shape()) : Dim()}; }},
      {"Identity", Reshaped},
      {"Reshape", Reshaped},
      {"Flatten", Reshaped},
      {"Squeeze", Reshaped},
      {"Unsqueeze", Reshaped},
      {"Expand", [](N n, const Ints& index) { return At(n.x(), index); }},
      {"Concat", Concatenated},
      {"Gather", Gathered},
      {"Slice", Sliced},
      {"Transpose", Transposed},
      {"ConstantOfShape", Filled},
      {"Range",
       [](N n, const Ints& index) {
         return Element{Nth(n.x(0), 0).integer + Nth(n.x(2), 0).integer * index[0]};
       }},
      {"Where", Selected},
      {"Cast", cast},
      {"CastLike", cast},
      {"Add", Arithmetic(add, [](double a, double b) { return a + b; })},
      {"Sub", Arithmetic([](D a, D b) { return a - b; }, [](double a, double b) { return a - b; })},
      {"Mul", Arithmetic(multiply, [](double a, double b) { return a * b; })},
      {"Div", Arithmetic(
                  Quotient, [](double a, double b) { return a / b; }, false)},
      {"Pow", Arithmetic(
                  power, [](double a, double b) { return std::pow(a, b); }, false)},
      {"Min",
       Arithmetic(MinDim, [](double a, double b) { return std::isnan(b) ? b : std::min(a, b); })},
      {"Max",
       Arithmetic(MaxDim, [](double a, double b) { return std::isnan(b) ? b : std::max(a, b); })},
      {"Mod", modulo},
      {"And", Arithmetic([](D a, D b) { return a.Is(0) || b.Is(0) ? 0 : a * b; }, nullptr)},
      {"Or", Arithmetic([](D a, D b) { return a.Is(1) || b.Is(1) ? 1 : a + b; }, nullptr)},
      {"Not", Unary([](D a) { return 1 - a; }, nullptr)},
      {"Neg", Unary([](D a) { return 0 - a; }, [](double a) { return -a; })},
      {"Abs", Unary([](D a) { return MaxDim(a, 0 - a); }, [](double a) { return std::abs(a); })},
      {"Floor", Unary(same, [](double a) { return std::floor(a); })},
      {"Ceil", Unary(same, [](double a) { return std::ceil(a); })},
      {"Sqrt", Unary(unknown, [](double a) { return std::sqrt(a); })},
      {"Reciprocal", Unary(unknown, [](double a) { return 1 / a; })},
      {"Equal", Comparison(Equals)},
      {"Less", Comparison(Less)},
      {"LessOrEqual", Comparison(LessOrEqual)},
      {"Greater", Comparison(Less, /*swapped=*/true)},
      {"GreaterOrEqual", Comparison(LessOrEqual, /*swapped=*/true)},
      {"ReduceProd", Total(multiply)},
      {"ReduceSum", Total(add)},
      {"ReduceMin", Total(MinDim)},
      {"ReduceMax", Total(MaxDim)},
  };
}

// Brings a result into its type: a float gets its real value, and an integer that wraps is unknown.
Element Stored(const Element& element, DType dtype) {
  const std::optional<int64_t>& whole = element.integer.constant();
  if (IsFloat(dtype)) return Converted(element, dtype, dtype);
  if (dtype == DType::kInt64 || dtype == DType::kBool) return element;
  if (!whole) return dtype == DType::kInt32 ? element : Element();
  const auto range = QuantizedRange(dtype).value_or(std::pair(0.0, 0x1p31));
  const auto number = static_cast<double>(*whole);
  return number >= range.first && number <= range.second ? element : Element();
}

std::optional<Contents> Evaluate(Value output, const std::function<Element(const Ints&)>& at) {
  const std::optional<Ints> dims = StaticDims(output.type().shape);
  const std::optional<int64_t> count = dims ? ElementCount(*dims) : std::nullopt;
  if (!count || *count > kMaxTrackedElements || !IsNumeric(output.dtype()) ||
      !IsTensor(output.type())) {
    return std::nullopt;
  }
  Contents contents;
  Ints index(dims->size());
  for (int64_t i = 0; i < *count; ++i) {
    contents.push_back(Stored(at(index), output.dtype()));
    for (size_t axis = index.size(); axis-- > 0 && ++index[axis] == (*dims)[axis];) index[axis] = 0;
  }
  const auto is_unknown = [](const Element& e) { return !e.real && e.integer.is_unknown(); };
  if (*count > 0 && std::ranges::all_of(contents, is_unknown)) return std::nullopt;
  return contents;
}

void InferSplitContents(const NodeView& n) {
  const int64_t axis = n.x().axis(n.Int("axis"));
  Dim offset = 0;
  for (const Value part : n.outputs()) {
    part.def()->contents = Evaluate(part, [&](Ints index) {
      index[axis] = (offset + index[axis]).constant().value_or(-1);
      return offset.constant() ? At(n.x(), index) : Element();
    });
    offset = offset + part.dim(axis);
  }
}

}  // namespace

void InferContents(const Node& node) {
  static const auto& evaluators = *new auto(MakeEvaluators());
  const NodeView n = View(node);
  const auto tracked = [](Value input) { return input && input.def()->contents; };
  const bool reads_shape = (node.Is("Shape") || node.Is("Size")) && n.x().has_rank();
  const auto ranked = [](Value input) { return !input || input.has_rank(); };
  if (!node.domain.empty() || !std::ranges::all_of(node.inputs, ranked) ||
      (!reads_shape && std::ranges::none_of(node.inputs, tracked))) {
    return;
  }
  if (node.Is("Split") && tracked(n.x())) return InferSplitContents(n);
  if (const auto found = evaluators.find(node.op_type); found != evaluators.end()) {
    n.y().def()->contents =
        Evaluate(n.y(), [&](const Ints& index) { return found->second(n, index); });
  }
}

}  // namespace onnxgrad
