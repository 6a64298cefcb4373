// Gathers and scatters. Indices may repeat.

#include "blocks/indexing.h"

#include "autograd/rules.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

Grads GatherRule(Backward& n) { return {GatherAdjoint(n.x(), n.x(1), n.dy(), n.Int("axis"))}; }

// ScatterElements and ScatterND, which differ only in how they read what they wrote to.
class ScatterGradients {
 public:
  explicit ScatterGradients(Backward& n)
      : n_(n), data_(n.x(0)), updates_(n.x(2)), dy_(Widen(n.dy())) {}

  Grads Get() const {
    const std::string reduction = n_.String("reduction", "none");
    if (reduction == "add") return {dy_, Value(), Read(dy_)};
    if (reduction == "mul") return OfProduct();
    if (reduction == "max" || reduction == "min") return OfExtreme();
    const Value zeros = Full(n_.builder(), {ShapeOf(updates_)}, 0, dy_.dtype());
    return {Op(n_.op_type(), {dy_, n_.x(1), zeros}, n_.attributes()), Value(), Read(dy_)};
  }

 private:
  // For each update, the element of `x` at its target.
  Value Read(Value x) const {
    return n_.op_type() == "ScatterND"
               ? Op("GatherND", {x, n_.x(1)})
               : Op("GatherElements", {x, n_.x(1)}, {{"axis", n_.Int("axis")}});
  }

  Value Combine(Value base, Value updates, const char* reduction) const {
    const Value targets = Flat(Read(FlatPositions(data_)));
    return ReshapeLike(
        Op("ScatterElements", {Flat(base), targets, Flat(updates)}, {{"reduction", reduction}}),
        data_);
  }

  Value Count(Value in_data, Value in_updates) const {
    return Combine(Indicator(in_data, dy_.dtype()), Indicator(in_updates, dy_.dtype()), "add");
  }

  // Each factor gets the product of the others, found without dividing by a zero.
  Grads OfProduct() const {
    const auto nonzero = [](Value x) { return Where(Equal(x, 0), 1, Widen(x)); };
    const Value zeros = Count(Equal(data_, 0), Equal(updates_, 0));
    const Value scaled = dy_ * Combine(nonzero(data_), nonzero(updates_), "mul");
    const auto gradient = [&](Value x, Value zero_count, Value product) {
      return Where(zero_count > Indicator(Equal(x, 0), dy_.dtype()), 0, product / nonzero(x));
    };
    return {gradient(data_, zeros, scaled), Value(), gradient(updates_, Read(zeros), Read(scaled))};
  }

  // Elements that tie share the gradient equally.
  Grads OfExtreme() const {
    // A runtime that computes 16-bit types in float32 may round the output but not the inputs.
    const Value data = Widen(data_);
    const Value updates = Widen(updates_);
    const Value y = Identical(data, data_)
                        ? n_.y()
                        : Op(n_.op_type(), {data, n_.x(1), updates}, n_.attributes());
    const Value data_wins = Equal(data, y);
    const Value update_wins = Equal(updates, Read(y));
    const Value share = dy_ / Count(data_wins, update_wins);
    return {Where(data_wins, share, 0), Value(), Where(update_wins, Read(share), 0)};
  }

  Backward& n_;
  Value data_;
  Value updates_;
  Value dy_;
};

// Of equal elements, the first gets the gradient.
Grads UniqueRule(Backward& n) {
  const Value first = n.builder().Op("Unique", {n.x()}, n.attributes(), 2)[1];
  return {n.has("axis") ? GatherAdjoint(n.x(), first, n.dy(), n.Int("axis"))
                        : ScatterAddFlat(n.x(), first, n.dy())};
}

Grads OneHotRule(Backward& n) {
  const Value off_and_on = n.builder().Constant({0, 1}, {2}, n.dy().dtype());
  const Value is_on = Op("OneHot", {n.x(0), n.x(1), off_and_on}, n.attributes()) > 0;
  const auto total = [](Value x) { return Unsqueeze(SumAll(x), {0}); };
  return {Value(), Value(),
          Concat({total(Where(is_on, 0, n.dy())), total(Where(is_on, n.dy(), 0))}, 0)};
}

}  // namespace

void AddIndexingRules(Rules& rules) {
  using B = Backward&;
  rules.Add("Gather", GatherRule).Only({0});
  rules
      .Add("GatherElements",
           [](B n) { return Grads{ScatterAdd(ShapeOf(n.x()), n.x(1), n.dy(), n.Int("axis"))}; })
      .AnyRank()
      .Only({0});
  rules
      .Add("TopK",
           [](B n) { return Grads{ScatterAdd(ShapeOf(n.x()), n.y(1), n.dy(), n.Int("axis", -1))}; })
      .AnyRank()
      .Only({0});
  for (const char* op : {"ScatterElements", "ScatterND"}) {
    rules.Add(op, [](B n) { return ScatterGradients(n).Get(); }).AnyRank().Only({0, 2});
  }
  rules.Add("Unique", UniqueRule).AnyRank().Only({0});
  rules.Add("OneHot", OneHotRule).AnyRank().Only({2});
}

}  // namespace onnxgrad
