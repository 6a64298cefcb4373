// Sequences and optionals.

#include "autograd/cotangents.h"
#include "autograd/rules.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"

namespace onnxgrad {
namespace {

// The position in input `index`, counted from the front of the node's sequence.
Value Position(const Backward& n, size_t index) {
  const Value given =
      n.x(index) ? Cast(AsScalar(n.x(index)), DType::kInt64) : n.builder().Index(-1);
  return given.constant_scalar() >= 0
             ? given
             : Where(given < 0, given + Op("SequenceLength", {n.x()}), given);
}

Grads ConstructRule(Backward& n) {
  Grads grads;
  for (int64_t i = 0; i < std::ssize(n.inputs()); ++i) {
    grads.push_back(Op("SequenceAt", {n.dy(), n.builder().Index(i)}));
  }
  return grads;
}

Grads AtRule(Backward& n) {
  const Value at = Position(n, 1);
  return {Op("SequenceInsert", {Op("SequenceErase", {ZeroGradient(n.x()), at}), n.dy(), at})};
}

Grads InsertRule(Backward& n) {
  const Value at = n.x(2) ? Position(n, 2) : n.builder().Index(-1);
  return {Op("SequenceErase", {n.dy(), at}), Op("SequenceAt", {n.dy(), at})};
}

Grads EraseRule(Backward& n) {
  const Value at = Position(n, 1);
  return {Op("SequenceInsert", {n.dy(), ZeroGradient(Op("SequenceAt", {n.x(), at})), at})};
}

Grads SplitToSequenceRule(Backward& n) {
  const bool dropped_axis = !n.x(1) && n.Int("keepdims", 1) == 0;
  return {
      Op("ConcatFromSequence", {n.dy()}, {{"axis", n.Int("axis")}, {"new_axis", dropped_axis}})};
}

Grads ConcatFromSequenceRule(Backward& n) {
  const int64_t axis = n.Int("axis");
  if (n.Int("new_axis") != 0)
    return {Op("SplitToSequence", {n.dy()}, {{"axis", axis}, {"keepdims", 0}})};
  const Values sizes = Repeat(Op("SequenceLength", {n.x()}), {}, [&](Value at, const Values&) {
    return Values{AsScalar(SizeOf(Op("SequenceAt", {n.x(), at}), axis))};
  });
  return {Op("SplitToSequence", {n.dy(), sizes[0]}, {{"axis", axis}})};
}

}  // namespace

void AddSequenceRules(Rules& rules) {
  rules.Add("SequenceConstruct", ConstructRule).AnyRank();
  rules.Add("SequenceAt", AtRule).AnyRank().Only({0});
  rules.Add("SequenceInsert", InsertRule).AnyRank().Only({0, 1});
  rules.Add("SequenceErase", EraseRule).AnyRank().Only({0});
  rules.Add("SplitToSequence", SplitToSequenceRule).AnyRank().Only({0});
  rules.Add("ConcatFromSequence", ConcatFromSequenceRule).AnyRank();
  for (const char* op : {"Optional", "OptionalGetElement"}) {
    rules.Add(op, [](Backward& n) { return Grads{n.dy()}; }).AnyRank();
  }
}

}  // namespace onnxgrad
