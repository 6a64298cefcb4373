// The builder's lower level, for passes and for rules with subgraphs.

#ifndef ONNXGRAD_BLOCKS_NODES_H_
#define ONNXGRAD_BLOCKS_NODES_H_

#include <functional>
#include <vector>

#include "ir/graph.h"

namespace onnxgrad {

// Checks the node against its schema, infers its outputs and adds it to the current scope. There
// is one hint per output: what the caller knows of its type, which fills in what inference leaves
// open. After a fault, the outputs are poisoned.
Values AddNode(Arena& arena, Node node, std::vector<Type> hints);

// `x`, known to have this shape.
Value WithShape(Value x, const std::optional<Shape>& shape);

// Runs `body(iteration, carried)` `count` times; `count` holds one int64 and `iteration` is an
// int64 scalar. The body returns the next carried values, which must keep their shapes, and then
// any values to be stacked along a new first axis. The result has the same order.
using LoopBody = std::function<Values(Value iteration, const Values& carried)>;
Values Repeat(Value count, const Values& initial, const LoopBody& body);

// The parts of Repeat, for a body that finds its carried values as it goes.
class LoopBuilder {
 public:
  explicit LoopBuilder(Value count);

  Value iteration() const { return iteration_; }

  // Adds a carried value and returns its place in the body, where it has the type `inside`.
  Value Carry(Value initial, const Type& inside);

  Values Finish(Values next_then_stacked);

 private:
  Arena& arena_;
  Values inputs_;
  Value iteration_;
  Value condition_;
};

// An If node. `condition` holds one bool.
Values Branch(Value condition, const std::function<Values()>& if_true,
              const std::function<Values()>& if_false);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_NODES_H_
