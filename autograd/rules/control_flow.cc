// If and Loop. Values inside a subgraph cannot be read from outside, so the backward subgraph runs
// the forward one again, and the sweep recurses into that copy.

#include <algorithm>

#include "autograd/cotangents.h"
#include "autograd/rules.h"
#include "autograd/sweep.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

// What the node's subgraphs read from outside and needs a gradient.
Values ActiveCaptures(const Backward& n) {
  Values captures;
  ValueSet seen;
  for (const Graph* graph : Subgraphs(n.node())) {
    for (const Value value : graph->captures) {
      if (n.sweep().IsActive(value) && seen.insert(value.def()).second) captures.push_back(value);
    }
    for (const Node* node : AllNodes(graph->outputs, graph)) {
      if (!IsRandom(*node)) continue;
      n.builder().Fail(
          Text(Describe(*node),
               " would draw other numbers in the backward pass. Move it out of the subgraph."));
    }
  }
  return captures;
}

Value OrZeros(Value gradient, Value primal) { return gradient ? gradient : ZeroGradient(primal); }

Grads IfRule(Backward& n) {
  Arena& arena = *n.builder().arena();
  const Values captures = ActiveCaptures(n);
  Values seeds;
  for (size_t i = 0; i < n.outputs().size(); ++i) seeds.push_back(n.has_dy(i) ? n.dy(i) : Value());
  const auto backward = [&](const char* branch) {
    return [&, branch] {
      const Values outputs = Rewriter(arena).Inline(Subgraph(n.node(), branch), {});
      Values gradients = Sweep::Run(arena, n.sweep().rules(), outputs, seeds, captures);
      std::ranges::transform(gradients, captures, gradients.begin(), OrZeros);
      return gradients;
    };
  };
  const Values gradients = Branch(n.x(), backward("then_branch"), backward("else_branch"));
  for (size_t i = 0; i < captures.size(); ++i) n.sweep().Accumulate(captures[i], gradients[i]);
  return {};
}

// Makes a Loop record the values that each iteration starts from.
class Tape {
 public:
  explicit Tape(const Backward& n)
      : n_(n),
        arena_(*n.builder().arena()),
        body_(Subgraph(n.node(), "body")),
        records_(carried()) {
    Operands inputs(n.inputs().begin(), n.inputs().end());
    std::vector<size_t> listed;
    std::vector<size_t> stacked;
    for (size_t i = 0; i < carried(); ++i) {
      if (!IsTensor(Carried(i).type())) continue;
      (KeepsShape(i) ? stacked : listed).push_back(i);
      if (KeepsShape(i)) continue;
      inputs.emplace_back(n.builder().Op("SequenceEmpty", {}, {{"dtype", Carried(i).dtype()}})[0]);
    }

    Rewriter copy(arena_);
    Values results = copy.OpenCopy(body_);
    auto end_of_carried = results.begin() + 1 + static_cast<ptrdiff_t>(carried());
    for (const size_t i : listed) {
      const Value list = arena_.AddGraphInput({.dtype = Carried(i).dtype(), .is_sequence = true});
      end_of_carried =
          1 + results.insert(end_of_carried, Op("SequenceInsert", {list, copy.Mapped(Carried(i))}));
    }
    for (const size_t i : stacked) results.push_back(copy.Mapped(Carried(i)));
    results.push_back(copy.Mapped(body_.inputs[0]));
    const size_t count = results.size() - 1;
    const Values outputs =
        n.builder().Op("Loop", inputs, {{"body", arena_.CloseGraph(results)}}, count);

    count_ = AsScalar(SizeOf(outputs.back(), 0));
    for (size_t i = 0; i < listed.size(); ++i) records_[listed[i]] = outputs[carried() + i];
    for (size_t i = 0; i < stacked.size(); ++i)
      records_[stacked[i]] = outputs[count - 1 - stacked.size() + i];
    for (size_t i = 0; i < n.outputs().size() && !AnyPoisoned(outputs); ++i) {
      arena_.Rehome(n.outputs()[i], outputs[i < carried() ? i : i + listed.size()]);
    }
  }

  size_t carried() const { return n_.inputs().size() - 2; }
  Value Carried(size_t i) const { return body_.inputs[i + 2]; }
  bool KeepsShape(size_t i) const {
    return SameShape(Carried(i).type().shape, n_.x(i + 2).type().shape);
  }

  // How many iterations ran.
  Value count() const { return count_; }

  // The body's inputs in that iteration.
  Values InputsAt(Value step) const {
    Values inputs = {ReshapeLike(step, body_.inputs[0]),
                     Full(n_.builder(), {ShapeOf(body_.inputs[1])}, 1, DType::kBool)};
    Values replayed;
    for (size_t i = 0; i < carried(); ++i) {
      const Value record = records_[i];
      if (!record && replayed.empty()) replayed = Replay(step);
      const Value value = !record                     ? replayed[i]
                          : record.type().is_sequence ? Op("SequenceAt", {record, step})
                                                      : Gather(record, step);
      inputs.push_back(WithShape(value, Carried(i).type().shape));
    }
    return inputs;
  }

 private:
  // A carried sequence cannot be recorded, as sequences do not nest. Appending to one needs no
  // record; where a rule does read it, the loop runs again up to that iteration.
  Values Replay(Value step) const {
    Operands inputs(n_.inputs().begin(), n_.inputs().end());
    inputs[0] = step;
    const Graph* body = arena_.CloseGraph(Rewriter(arena_).OpenCopy(body_));
    return n_.builder().Op("Loop", inputs, {{"body", body}}, n_.outputs().size());
  }

  const Backward& n_;
  Arena& arena_;
  const Graph& body_;
  Values records_;
  Value count_;
};

// The nodes that read row `iteration` of a captured tensor. Their gradients are stacked, which
// spares every iteration a sum of the size of the whole tensor.
std::vector<const Node*> RowReaders(const Backward& n, const Graph& body) {
  std::vector<const Node*> readers = TopologicalOrder(body.outputs, &body);
  std::erase_if(readers, [&](const Node* node) {
    const NodeView gather = View(*node);
    return !node->Is("Gather") || gather.Int("axis") != 0 ||
           !Identical(gather.x(1), body.inputs[0]) || gather.x(1).rank() != 0 ||
           gather.x().def()->scope == &body || !gather.x().has_rank() ||
           !n.sweep().IsActive(gather.y());
  });
  return readers;
}

Grads LoopRule(Backward& n) {
  Arena& arena = *n.builder().arena();
  Sweep& sweep = n.sweep();
  const Graph& body = Subgraph(n.node(), "body");
  const Values captures = ActiveCaptures(n);
  const std::vector<const Node*> readers = RowReaders(n, body);
  const Tape tape(n);
  if (AnyPoisoned({tape.count()})) return {};

  std::vector<size_t> states;  // The carried values that have a gradient.
  Values last_gradients;
  for (size_t i = 0; i < tape.carried(); ++i) {
    if (!n.needs(i + 2) && !sweep.IsActive(tape.Carried(i)) && !sweep.IsActive(body.outputs[i + 1]))
      continue;
    states.push_back(i);
    last_gradients.push_back(n.dy(i));
  }
  Values zeros;
  std::ranges::transform(captures, std::back_inserter(zeros), ZeroGradient);

  LoopBuilder loop(tape.count());
  const Value step = tape.count() - 1 - loop.iteration();
  const Values inputs = tape.InputsAt(step);
  Rewriter copy(arena);
  const Values outputs = copy.Inline(body, inputs);
  Values seeds(outputs.size());
  Values sources;
  for (size_t k = 0; k < states.size(); ++k) {
    Type type = GradientType(tape.Carried(states[k]));
    if (type.shape && !tape.KeepsShape(states[k])) type.shape.emplace(type.shape->size());
    seeds[states[k] + 1] = loop.Carry(last_gradients[k], type);
    sources.push_back(inputs[states[k] + 2]);
  }
  for (size_t i = tape.carried(); i < n.outputs().size(); ++i) {
    if (n.has_dy(i)) seeds[i + 1] = Gather(n.dy(i), step);
  }
  std::ranges::copy(captures, std::back_inserter(sources));
  for (const Node* reader : readers) sources.push_back(copy.Mapped(reader->outputs[0]));
  const Values gradients = Sweep::Run(arena, sweep.rules(), outputs, seeds, sources);

  Values results;
  Values summed;
  size_t at = 0;
  for (; at < states.size(); ++at) results.push_back(OrZeros(gradients[at], sources[at]));
  for (size_t i = 0; i < captures.size(); ++i, ++at) {
    if (!gradients[at]) continue;
    summed.push_back(captures[i]);
    results.push_back(AddGradients(loop.Carry(zeros[i], GradientType(captures[i])), gradients[at]));
  }
  for (; at < sources.size(); ++at) results.push_back(OrZeros(gradients[at], sources[at]));
  const Values totals = loop.Finish(results);

  Grads grads(n.inputs().size());
  auto total = totals.begin();
  for (const size_t i : states) grads[i + 2] = *total++;
  for (const Value capture : summed) sweep.Accumulate(capture, *total++);
  for (const Node* reader : readers) {
    const Value table = reader->inputs[0];
    // After no iteration, onnxruntime gives the stack other sizes than it declares.
    const Value sizes = JoinSizes(n.builder(), {tape.count(), ShapeOf(table, 1, table.rank())});
    const Value rows = Flip(Op("Reshape", {*total++, sizes}, {{"allowzero", 1}}), 0);
    sweep.Accumulate(table,
                     PadOrCrop(rows, 0, n.builder().List({0}), SizeOf(table, 0) - tape.count()));
  }
  return grads;
}

}  // namespace

void AddControlFlowRules(Rules& rules) {
  rules.Add("If", IfRule).AnyRank();
  rules.Add("Loop", LoopRule).AnyRank();
}

}  // namespace onnxgrad
