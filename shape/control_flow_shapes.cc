// Shapes of If, Loop and the operators on sequences.

#include "base/dim.h"
#include "base/dtype.h"
#include "shape/rules.h"

namespace onnxgrad {
namespace {

Type Either(Inference& n, Value a, Value b) {
  if (IsTyped(a.type()) && IsTyped(b.type()) &&
      (a.dtype() != b.dtype() || a.type().is_sequence != b.type().is_sequence)) {
    n.Fail(Text(Describe(a), " and ", Describe(b), " must have the same type"));
  }
  return EitherType(a.type(), b.type());
}

void IfShape(Inference& n) {
  const Values& if_true = Subgraph(n.node(), "then_branch").outputs;
  const Values& if_false = Subgraph(n.node(), "else_branch").outputs;
  if (if_true.size() != n.types().size() || if_false.size() != n.types().size()) {
    return n.Fail(Text("each branch must have ", Count(n.types().size(), "output")));
  }
  for (size_t i = 0; i < if_true.size(); ++i) n.out(i) = Either(n, if_true[i], if_false[i]);
}

// Known if nothing but the trip count can end the loop.
Dim IterationCount(Inference& n, const Graph& body) {
  Value condition = body.outputs[0];
  while (const Node* copy = ProducerIf(condition, "Identity")) condition = copy->inputs[0];
  const bool keeps_going = Identical(condition, body.inputs[1]) || condition.constant_scalar() == 1;
  if (!keeps_going || (n.x(1) && n.x(1).constant_scalar() != 1)) return {};
  const std::optional<Shape> count = n.Elements(0);
  return count && count->size() == 1 ? MaxDim(count->front(), 0) : Dim();
}

void LoopShape(Inference& n) {
  const Graph& body = Subgraph(n.node(), "body");
  if (body.inputs.size() != n.inputs().size() || body.outputs.size() != n.types().size() + 1 ||
      n.inputs().size() > n.types().size() + 2) {
    return n.Fail("its body's inputs and outputs do not match its own in number");
  }
  const size_t carried = n.inputs().size() - 2;
  for (size_t i = 0; i < n.types().size(); ++i) {
    const Value result = body.outputs[i + 1];
    if (i < carried) {
      n.out(i) = Either(n, n.x(i + 2), result);
      n.out(i).is_optional = result.type().is_optional;
    } else if (n.out(i) = ElementType(result.type()); n.out(i).shape) {
      n.out(i).shape->insert(n.out(i).shape->begin(), IterationCount(n, body));
    }
  }
}

Type SequenceOf(Type element) {
  element.is_sequence = true;
  return element;
}

void SequenceConstructShape(Inference& n) {
  n.out() = SequenceOf(n.x().type());
  for (const Value element : n.inputs()) n.out() = EitherType(n.out(), SequenceOf(element.type()));
}

void SplitToSequenceShape(Inference& n) {
  n.out() = SequenceOf(n.x().type());
  if (!n.HasRanks(1, 1)) return;
  const int64_t axis = n.x().axis(n.Int("axis"));
  Shape& shape = *n.out().shape;
  if (!n.x(1) && n.Int("keepdims", 1) == 0) {
    shape.erase(shape.begin() + axis);
    return;
  }
  const Shape sizes = n.x(1) ? n.Elements(1).value_or(Shape()) : Shape{1};
  const Dim size = sizes.empty() ? Dim() : sizes.front();
  const bool listed = n.x(1).has_rank() && n.x(1).rank() > 0;
  const bool even = listed ? SameShape(sizes, Shape(sizes.size(), size))
                           : Same(FloorDiv(shape[axis], size) * size, shape[axis]);
  shape[axis] = even ? size : Dim();
}

}  // namespace

void AddControlFlowShapes(ShapeRules& rules) {
  rules["If"] = IfShape;
  rules["Loop"] = LoopShape;
  rules["SequenceEmpty"] = [](Inference& n) {
    n.out() = {.dtype = static_cast<DType>(n.Int("dtype", 1)),
               .is_sequence = true,
               .is_empty_sequence = true};
  };
  rules["SequenceConstruct"] = SequenceConstructShape;
  rules["SequenceInsert"] = [](Inference& n) {
    if (n.x(0).dtype() != n.x(1).dtype()) {
      n.Fail(Text(Describe(n.x(0)), " cannot hold ", Describe(n.x(1))));
    }
    n.out() = EitherType(n.x(0).type(), SequenceOf(n.x(1).type()));
  };
  rules["SplitToSequence"] = SplitToSequenceShape;
}

}  // namespace onnxgrad
