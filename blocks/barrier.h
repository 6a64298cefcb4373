// "Not before this value". ONNX has no edges that only order nodes, and a runtime folds, merges or
// reorders whatever it can. A barrier is the one way in which onnxgrad holds a value back.

#ifndef ONNXGRAD_BLOCKS_BARRIER_H_
#define ONNXGRAD_BLOCKS_BARRIER_H_

#include "ir/graph.h"

namespace onnxgrad {

// `x`, but no sooner than `signal` has been computed. `signal` is a tensor of numbers, or a mask
// that compares `x`. The result is a barrier node, which lowering turns into arithmetic.
Value After(Value x, Value signal);

// That arithmetic, for a pass that runs after lowering. One barrier may hold several values.
class LoweredBarrier {
 public:
  explicit LoweredBarrier(Value signal);
  Value Hold(Value x) const;

 private:
  Value mask_;
  Value never_;  // A scalar that is false, though no runtime can tell before it has the signal.
};

// What `value` is without its barrier, if it has one.
Value SkipBarrier(Value value);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_BARRIER_H_
