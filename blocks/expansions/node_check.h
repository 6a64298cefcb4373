// The checks that an expansion makes before it builds on a node.

#ifndef ONNXGRAD_BLOCKS_EXPANSIONS_NODE_CHECK_H_
#define ONNXGRAD_BLOCKS_EXPANSIONS_NODE_CHECK_H_

#include <string>
#include <vector>

#include "onnxgrad/builder.h"

namespace onnxgrad {

// Records the first condition that does not hold, and ignores those after it.
class NodeCheck {
 public:
  struct Input {
    const char* name;
    Ints ranks;  // Those allowed; empty for any, even an unknown one.
  };

  explicit NodeCheck(const NodeView& node) : node_(node) {}

  // The first `required` inputs must be present, and none beyond `inputs` may be.
  NodeCheck& Inputs(size_t required, const std::vector<Input>& inputs);

  // For a vendor's node, which no schema has checked.
  NodeCheck& OnlyAttributes(const std::vector<std::string>& names);

  // Refuses a nonzero value of any of these integer attributes.
  NodeCheck& Unset(const std::vector<std::string>& names);

  // An integer attribute that counts something, so that products of a few do not overflow.
  NodeCheck& Positive(const std::string& name, int64_t otherwise = 0);

  NodeCheck& OneOf(const std::string& name, const std::vector<std::string>& choices);

  // Refuses a shape that differs for certain. An omitted input passes.
  NodeCheck& HasShape(Value input, const Shape& shape);

  NodeCheck& That(bool holds, const std::string& otherwise);

  bool failed() const { return static_cast<bool>(fault_); }

  // What the expansion returns after a failure.
  Values Refusal() const;

 private:
  NodeView node_;
  Value fault_;
};

// False if `size` is known and no multiple of `divisor`, or if that is not positive.
bool MayDivide(int64_t divisor, const Dim& size);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_EXPANSIONS_NODE_CHECK_H_
