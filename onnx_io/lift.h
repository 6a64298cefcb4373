// Gives a node of an older opset the form that the newest opset has for it. ONNX's version
// converter is not used: it changes the results of several operators.

#ifndef ONNXGRAD_ONNX_IO_LIFT_H_
#define ONNXGRAD_ONNX_IO_LIFT_H_

#include "ir/graph.h"

namespace onnxgrad {

// Adds the node, or several that do its work, and returns at least one output.
Values AddLifted(Arena& arena, Node node, size_t output_count);

// The tensor of a Constant node, in whichever attribute it is given. Null if there is none.
TensorPtr ConstantTensor(const Node& node);

// The coefficients of HammingWindow before opset 29 made them attributes.
Attributes OldHammingCoefficients();

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_LIFT_H_
