// Tells tables that were computed from a formula from weights that were learnt, by their values.
// Learnt weights look like noise.

#ifndef ONNXGRAD_PARAMETERS_TABLES_H_
#define ONNXGRAD_PARAMETERS_TABLES_H_

#include "base/tensor.h"

namespace onnxgrad {

enum class Table : uint8_t {
  kNone,
  kCounting,    // 0, 1, 2 and so on, by which detectors turn a distribution into its mean.
  kWaves,       // Rows that are windowed sinusoids, ramps or symmetric filters.
  kLongWaves,   // The same with rows so long that they are surely a Fourier basis or the like.
  kFilterBank,  // Mostly zeros, and nothing negative.
};

// Reads a few rows at most, and as a rule only part of one. With `also_columns` it looks along the
// axis before the last as well, as tables of positions need.
Table RecognizeTable(const Tensor& tensor, bool also_columns);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_TABLES_H_
