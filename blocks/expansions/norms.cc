// Normalizations in primitive operators.

#include "blocks/expansions/expansions.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

constexpr double kDefaultEpsilon = 1e-5;

Value Affine(Value unit, Value scale, Value bias, Value like) {
  const auto channels = [&](Value list) { return PerChannel(Cast(list, unit.dtype()), like); };
  return Cast(unit * channels(scale) + channels(bias), like.dtype());
}

Values ExpandRmsNorm(const NodeView& n) {
  const Ints axes = AxisRange(n.x().axis(n.Int("axis", -1)), n.x().rank());
  const Value unit = Normalize(n.x(), axes, n.Float("epsilon", kDefaultEpsilon), false).unit;
  return {Cast(unit, n.x(1).dtype()) * n.x(1)};
}

Values ExpandBatchNorm(const NodeView& n) {
  const Value x = n.x();
  const double epsilon = n.Float("epsilon", kDefaultEpsilon);
  if (n.Int("training_mode") == 0) {
    const auto channels = [&](Value list) { return PerChannel(Cast(list, Widen(x).dtype()), x); };
    const Value unit = (Widen(x) - channels(n.x(3))) / Sqrt(channels(n.x(4)) + epsilon);
    return {Affine(unit, n.x(1), n.x(2), x)};
  }
  const Normalized batch = Normalize(x, AxesBesideChannels(x), epsilon);
  const double momentum = n.Float("momentum", 0.9);
  const auto updated = [&](Value running, Value current) {
    return Cast(Cast(running, current.dtype()) * momentum + Flat(current) * (1 - momentum),
                running.dtype());
  };
  const DType wide = batch.centered.dtype();
  const Value factor = Cast(n.x(1), wide) * Flat(batch.inverse_deviation);
  return {Cast(ChannelAffine(batch.centered, factor, Cast(n.x(2), wide)), x.dtype()),
          updated(n.x(3), batch.mean), updated(n.x(4), batch.variance)};
}

Values ExpandGroupNorm(const NodeView& n) {
  const Value x = n.x();
  const int64_t groups = n.Int("num_groups");
  if (groups < 1) return {n.builder().Fail("num_groups must be positive")};
  const Value grouped =
      Reshape(x, {SizeOf(x, 0), groups, SizeOf(x, 1) / groups, ShapeOf(x, 2, x.rank())});
  const Ints axes = AxisRange(2, grouped.rank());
  const Value unit = Normalize(grouped, axes, n.Float("epsilon", kDefaultEpsilon)).unit;
  return {Affine(ReshapeLike(unit, x), n.x(1), n.x(2), x)};
}

Values ExpandMeanVarianceNorm(const NodeView& n) {
  Ints axes = n.IntList("axes", {0, 2, 3});
  if (axes.empty()) axes = AxisRange(0, n.x().rank());
  const Value x = Widen(n.x());
  const Value centered = x - ReduceMean(x, axes);
  const Value deviation = Sqrt(ReduceMean(centered * centered, axes));
  return {Cast(centered / (deviation + n.Float("epsilon", 1e-9)), n.x().dtype())};
}

Values ExpandLpNorm(const NodeView& n) {
  const Value x = Widen(n.x());
  const Value norm = Op(n.Int("p", 2) == 1 ? "ReduceL1" : "ReduceL2", {x, Ints{n.Int("axis", -1)}});
  const Value zero = Equal(norm, 0);
  return {Cast(Where(zero, 0, x / Where(zero, 1, norm)), n.x().dtype())};
}

Values ExpandLrn(const NodeView& n) {
  constexpr int64_t kWidest = 1024;
  const int64_t size = n.Int("size");
  if (size < 1 || size > kWidest) return {n.builder().Fail("its size must be from 1 to 1024")};
  const Value x = Widen(n.x());
  const Builder builder = n.builder();
  const Value squares =
      PadOrCrop(x * x, 1, builder.List({(size - 1) / 2}), builder.List({size / 2}));
  Value sum;
  for (int64_t shift = 0; shift < size; ++shift) {
    const Value term = Slice(squares, 1, shift, SizeOf(x, 1) + shift);
    sum = sum ? sum + term : term;
  }
  const Value base =
      sum * (n.Float("alpha", 1e-4) / static_cast<double>(size)) + n.Float("bias", 1);
  return {Cast(x * Pow(base, -n.Float("beta", 0.75)), n.x().dtype())};
}

}  // namespace

void AddNormExpansions(Expansions& table) {
  table[{"", "RMSNormalization"}] = ExpandRmsNorm;
  table[{"", "BatchNormalization"}] = ExpandBatchNorm;
  table[{"", "GroupNormalization"}] = ExpandGroupNorm;
  table[{"", "MeanVarianceNormalization"}] = ExpandMeanVarianceNorm;
  table[{"", "LpNormalization"}] = ExpandLpNorm;
  table[{"", "LRN"}] = ExpandLrn;
}

}  // namespace onnxgrad
