// Keeps a gradient that was masked to zero at zero. Behind a mask a derivative may be infinite or
// NaN, as that of Log(0) is, and its product with zero would be NaN.

#ifndef ONNXGRAD_AUTOGRAD_MASKING_H_
#define ONNXGRAD_AUTOGRAD_MASKING_H_

#include "absl/container/flat_hash_map.h"
#include "ir/graph.h"
#include "onnxgrad/gradients.h"

namespace onnxgrad {

// Whether a derivative of the node can be infinite at finite inputs.
bool HasPole(const Backward& n);

class Masking {
 public:
  // Gets each node with the gradients that its rule gave, in the order of the sweep. Sets them to
  // zero where the output's gradient is. That takes a selection, which is slow, so it is done only
  // where a mask may have made such zeros.
  void KeepZeros(const Backward& n, Grads& gradients);

 private:
  enum class Mask : uint8_t {
    kNone,
    kPick,   // Some elements were passed over, as by Clip or Slice. They may lie at a pole.
    kWhere,  // Some were replaced, which is how models hide values that are infinite or NaN.
  };
  absl::flat_hash_map<const ValueDef*, Mask> masks_;
};

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_MASKING_H_
