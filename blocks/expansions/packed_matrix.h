// The weights of com.microsoft's MatMulNBits and GatherBlockQuantized, which pack several elements
// into each byte.

#ifndef ONNXGRAD_BLOCKS_EXPANSIONS_PACKED_MATRIX_H_
#define ONNXGRAD_BLOCKS_EXPANSIONS_PACKED_MATRIX_H_

#include "onnxgrad/builder.h"

namespace onnxgrad {

// Checks a MatMulNBits and computes its output with operators of opset 18. The weight is floats
// only while its product runs, and a large one only a tile at a time.
Value PackedProduct(const NodeView& n);

// The gradient of that node's input, from a node that has the output's gradient in its place.
Value PackedProductGradient(const NodeView& n);

// Checks a GatherBlockQuantized and computes its output. It unpacks only the rows that it takes.
Value UnpackedRows(const NodeView& n);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_EXPANSIONS_PACKED_MATRIX_H_
