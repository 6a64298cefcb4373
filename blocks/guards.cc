#include "blocks/guards.h"

#include <limits>

#include "blocks/indexing.h"

namespace onnxgrad {
namespace {

// The number of entries of the table in which the node looks up indices that vary from run to run.
std::optional<int64_t> TableSize(const Node& node) {
  const bool is_packed = node.IsMicrosoft("GatherBlockQuantized");
  if (!node.Is("Gather") && !is_packed) return std::nullopt;
  const NodeView n = View(node);
  Value table = n.x(0);
  while (Producer(table) != nullptr &&
         IsOneOf(Producer(table)->op_type,
                 {"Cast", "DequantizeLinear", "Identity", "Reshape", "Transpose"}))
    table = Producer(table)->inputs[0];
  if (table.def()->tensor == nullptr || n.x(1).def()->tensor != nullptr || n.x(1).constant_ints())
    return std::nullopt;
  return n.x(0).dim(n.Int(is_packed ? "gather_axis" : "axis")).constant();
}

Value NanUnlessAll(Value holds, Value x) {
  // A factor reaches the gradients too, which a term would not.
  const Value zero = x.builder().Scalar(0, DType::kFloat32);
  const Value poison = SumAll(Where(holds, zero, std::numeric_limits<double>::quiet_NaN()));
  return x * Cast(1 + poison, x.dtype());
}

}  // namespace

Value ZeroIfAll(Value holds, const std::string& rule) {
  const Value failures = SumAll(Where(holds, holds.builder().Index(0), 1));
  const Arena::Origin origin(*holds.arena(), rule,
                             [] { return std::string("a check of the batch"); });
  const Value found = Gather(holds.builder().List({0}), failures);
  // A runtime that passes over the index may give any number.
  return Where(Equal(found, 0), found, 0);
}

Value ZeroIfPaddedOnRight(Value is_real, const std::string& mask_name) {
  const Value lengths = ReduceSum(Cast(is_real, DType::kInt64), {1});
  return ZeroIfAll(Not(is_real) | (Iota(SizeOf(is_real, 1)) < lengths),
                   mask_name + "_must_be_padded_on_the_right");
}

Value CheckedLoss(Value loss, Value holds, const std::string& rule) {
  const Builder builder = loss.builder();
  const Arena::Origin origin(*loss.arena(), rule,
                             [] { return std::string("a check of the batch"); });
  const Value found = Gather(builder.List({0}), Where(holds, builder.Index(0), 1));
  const Value factor = Where(holds & Equal(found, 0), builder.Scalar(1, DType::kFloat32),
                             std::numeric_limits<double>::quiet_NaN());
  return loss * Cast(factor, loss.dtype());
}

Value NanIfLookupFails(Value loss) {
  absl::flat_hash_set<std::pair<const ValueDef*, int64_t>> checked;
  for (const Node* node : TopologicalOrder({loss}, nullptr)) {
    const std::optional<int64_t> size = TableSize(*node);
    if (!size || !checked.emplace(node->inputs[1].def(), *size).second) continue;
    const Value indices = Cast(node->inputs[1], DType::kInt64);
    loss = NanUnlessAll((indices >= -*size) & (indices < *size), loss);
  }
  return loss;
}

}  // namespace onnxgrad
