// Runs a part of the model again on other inputs.

#ifndef ONNXGRAD_AUTOGRAD_TILING_REPLAY_H_
#define ONNXGRAD_AUTOGRAD_TILING_REPLAY_H_

#include <functional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "autograd/rules.h"
#include "ir/graph.h"

namespace onnxgrad {

// What stands for each of the model's values in a tile.
class Replay {
 public:
  Replay(const Values& originals, const Values& stand_ins);

  Value operator[](Value original) const { return stand_ins_.at(original.def()); }
  void Set(Value original, Value stand_in) { stand_ins_[original.def()] = stand_in; }

  // Adds a copy of a node that has one output. Its shape is inferred anew.
  Value Run(const Node& node);

 private:
  absl::flat_hash_map<const ValueDef*, Value> stand_ins_;
};

// Whether each element of the node's output follows from those at the same place in its inputs.
bool IsElementwise(const Node& node);

// A rule of the user's need not be linear, nor treat rows apart, so its node is never tiled.
bool HasCustomRule(const Rules& rules, const Node& node);

// What a Shape node gives for a tensor with these sizes.
Value ShapeNodeResult(const NodeView& n, Value sizes);

// The result of `function`, then its gradient for each input that `wanted` lists. Without a `seed`,
// the result is a scalar.
Values ValueAndGradients(const Rules& rules, const std::function<Value(const Values&)>& function,
                         Values inputs, const Ints& wanted, Value seed);

// The attribute of a tiled node that lists the inputs whose gradients it gives.
inline constexpr char kWanted[] = "wanted";

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_TILING_REPLAY_H_
