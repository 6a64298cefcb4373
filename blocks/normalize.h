// What all normalizations share. Statistics of 16-bit floats are taken in float32.

#ifndef ONNXGRAD_BLOCKS_NORMALIZE_H_
#define ONNXGRAD_BLOCKS_NORMALIZE_H_

#include "onnxgrad/builder.h"

namespace onnxgrad {

// `x` in the type in which its sums are taken.
Value Widen(Value x);

// All are widened, and keep the rank of the input.
struct Normalized {
  Value unit;      // (x - mean) * inverse_deviation
  Value centered;  // x - mean
  Value mean;      // Empty if not centered.
  Value variance;  // Biased; the mean square if not centered.
  Value inverse_deviation;
};

// Without centering, this is RMS normalization.
Normalized Normalize(Value x, const Ints& axes, double epsilon, bool centered = true);

// The widened gradient of the input, given that of `normalized.unit`.
Value NormalizeGradient(const Normalized& normalized, Value unit_gradient, const Ints& axes);

// The widened gradients of the input, the scale and the bias, where the input is centered over
// `axes` (none, if its statistics are given) and scaled by channel. `x.unit` is not read.
Values ChannelNormGradients(const Normalized& x, Value scale, Value dy, const Ints& axes);

// x * factor + offset in one pass. Both hold one number for each channel.
Value ChannelAffine(Value x, Value factor, Value offset);

// Every axis of `x` but the channels' (1), and a list of channel values shaped to broadcast on it.
Ints AxesBesideChannels(Value x);
Value PerChannel(Value list, Value x);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_NORMALIZE_H_
