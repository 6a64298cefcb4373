// Reading images at computed places, as weighted sums of gathered pixels.

#ifndef ONNXGRAD_BLOCKS_EXPANSIONS_TAPS_H_
#define ONNXGRAD_BLOCKS_EXPANSIONS_TAPS_H_

#include "onnxgrad/builder.h"

namespace onnxgrad {

// The pixels that make up each sample. The last axis lists a sample's taps.
struct Taps {
  Value index;
  Value weight;  // Empty if all are 1.
};

// The size of an axis of `x` as a scalar of `dtype`.
Value ExtentOf(Value x, int64_t axis, DType dtype);

// Unlike Clip, this maps NaN to `low`, so that the result is safe as an index, and has no gradient
// at the bounds, like PyTorch's samplers.
Value Confine(Value x, const Operand& low, const Operand& high);

// The two pixels around each coordinate. The indices are still floats, and may be out of range.
Taps LinearTaps(Value coordinate);

// Every pair of taps, indexed in row-major order. `inner_size` is that of the inner axis. If
// `outer` has no weights, either it has one tap per sample or `inner` has no weights either.
Taps CombineTaps(const Taps& outer, const Taps& inner, Value inner_size);

// Each tap's weighted pixel, shaped [..., taps, channels]. `images` is [batch, channels, ...], and
// the indices run through the batch and then the pixels in row-major order.
Value ReadTaps(Value images, const Taps& taps);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_EXPANSIONS_TAPS_H_
