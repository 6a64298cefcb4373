// Which tokens of a tensor the loss depends on, as the labels and the masks of a batch decide it.

#ifndef ONNXGRAD_PACKING_DEMAND_H_
#define ONNXGRAD_PACKING_DEMAND_H_

#include <functional>

#include "absl/container/flat_hash_map.h"
#include "packing/tokens.h"

namespace onnxgrad {

class Demand {
 public:
  // `is_known` tells the tensors that need no gradient and exist before any token is packed.
  Demand(const TokenGrid& grid, const Values& roots, std::function<bool(Value)> is_known);

  // Notes what the node needs of its operands. All its readers must have been visited.
  void Visit(const Node& node);

  // A bool for each token of the grid: whether one of `values` is needed there. Empty if that does
  // not show, so that all may be.
  Value Of(const Values& values) const;

 private:
  void Add(Value value, Value needed);
  Value PassedByGate(const Node& node, size_t operand, const TokenGrid::OperandAxes& axes) const;
  Value Picked(const Node& node, size_t operand) const;

  const TokenGrid& grid_;
  std::function<bool(Value)> is_known_;
  absl::flat_hash_map<const ValueDef*, Value> needed_;  // Empty for all tokens.
};

}  // namespace onnxgrad

#endif  // ONNXGRAD_PACKING_DEMAND_H_
