// Scan and SequenceMap as a Loop.

#include "base/dim.h"
#include "blocks/expansions/expansions.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

int64_t Entry(const NodeView& n, const char* attribute, size_t index) {
  const Ints list = n.IntList(attribute);
  return index < list.size() ? list[index] : 0;
}

Values ExpandScan(const NodeView& n) {
  const Graph& body = Subgraph(n.node(), "body");
  const int64_t scanned = n.Int("num_scan_inputs");
  const int64_t states = std::ssize(n.inputs()) - scanned;
  if (scanned < 1 || states < 0 || body.inputs.size() != n.inputs().size() ||
      std::ssize(body.outputs) < states) {
    return {n.builder().Fail("its inputs, its body and num_scan_inputs do not match in number")};
  }
  Values sequences;
  for (int64_t i = 0; i < scanned; ++i) {
    const Value sequence = MoveAxis(n.x(states + i), Entry(n, "scan_input_axes", i), 0);
    sequences.push_back(Entry(n, "scan_input_directions", i) != 0 ? Flip(sequence, 0) : sequence);
  }
  const Values initial(n.inputs().begin(), n.inputs().begin() + states);
  Values results = Repeat(SizeOf(sequences[0], 0), initial, [&](Value step, Values inputs) {
    for (const Value sequence : sequences) inputs.push_back(Gather(sequence, step));
    return Rewriter(*step.arena()).Inline(body, inputs);
  });
  for (int64_t i = 0; states + i < std::ssize(results); ++i) {
    Value& stacked = results[states + i];
    if (Entry(n, "scan_output_directions", i) != 0) stacked = Flip(stacked, 0);
    if (const int64_t axis = Entry(n, "scan_output_axes", i)) stacked = MoveAxis(stacked, 0, axis);
  }
  return results;
}

Values ExpandSequenceMap(const NodeView& n) {
  const Graph& body = Subgraph(n.node(), "body");
  if (body.inputs.size() != n.inputs().size()) {
    return {n.builder().Fail("its body's inputs do not match its own in number")};
  }
  Values empty;
  for (const Value output : body.outputs) {
    empty.push_back(n.builder().Op("SequenceEmpty", {}, {{"dtype", output.dtype()}})[0]);
  }
  Values results = Repeat(Op("SequenceLength", {n.x()}), empty, [&](Value step, Values sequences) {
    Values elements;
    for (const Value input : n.inputs()) {
      elements.push_back(input.type().is_sequence ? Op("SequenceAt", {input, step}) : input);
    }
    const Values mapped = Rewriter(*step.arena()).Inline(body, elements);
    for (size_t i = 0; i < mapped.size(); ++i) {
      sequences[i] = Op("SequenceInsert", {sequences[i], mapped[i]});
    }
    return sequences;
  });
  // Only the rank is sure to hold for every element.
  for (size_t i = 0; i < body.outputs.size(); ++i) {
    if (!body.outputs[i].has_rank()) continue;
    Shape shape = body.outputs[i].shape();
    std::ranges::replace_if(shape, std::not_fn(IsResolved), Dim());
    results[i] = WithShape(results[i], shape);
  }
  return results;
}

}  // namespace

void AddScanExpansions(Expansions& table) {
  table[{"", "Scan"}] = ExpandScan;
  table[{"", "SequenceMap"}] = ExpandSequenceMap;
}

}  // namespace onnxgrad
