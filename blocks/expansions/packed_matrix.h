// The weights of com.microsoft's MatMulNBits and GatherBlockQuantized, which pack several elements
// into each byte.

#ifndef ONNXGRAD_BLOCKS_EXPANSIONS_PACKED_MATRIX_H_
#define ONNXGRAD_BLOCKS_EXPANSIONS_PACKED_MATRIX_H_

#include "onnxgrad/builder.h"

namespace onnxgrad {

// Checks the node and computes its weight as [N, K] floats, with operators of opset 18.
Value UnpackedMatrix(const NodeView& n);

// Checks a GatherBlockQuantized and computes its output. It unpacks only the rows that it takes.
Value UnpackedRows(const NodeView& n);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_EXPANSIONS_PACKED_MATRIX_H_
