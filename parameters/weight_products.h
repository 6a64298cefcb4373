// Finds the matrix products that multiply by a stored matrix, in whatever form a file has them.

#ifndef ONNXGRAD_PARAMETERS_WEIGHT_PRODUCTS_H_
#define ONNXGRAD_PARAMETERS_WEIGHT_PRODUCTS_H_

#include <cstdint>
#include <optional>

#include "ir/graph.h"

namespace onnxgrad {

// The weight that a value is a copy of, but for its type, its quantization or a transposition.
struct WeightView {
  Value weight;             // Empty if there is none.
  bool transposed = false;  // Only ever for a matrix.
  bool quantized = false;
  Values steps;  // The values on the way, without the weight.
};
WeightView TraceWeight(Value value);

enum class LayerKind : uint8_t { kLinear, kConvolution, kEmbedding };

// The node's first output is `alpha * x @ matrix` or `alpha * matrix @ x`, plus what does not
// depend on the weight. In a fused node, that product is only the first step.
struct WeightProduct {
  WeightView operand;
  Value x;
  int64_t input_size = 0;  // The length of the matrix's axis that the product sums over.
  int64_t output_size = 0;
  bool rows_are_outputs = false;  // Whether the weight is stored as [outputs, inputs].
  bool weight_is_left = false;
  bool x_is_transposed = false;
  bool is_fused = false;
  double alpha = 1;
  LayerKind kind = LayerKind::kLinear;
  Value x_scale;  // Only HeadOf gives a layer whose `x` holds integers, with these two.
  Value x_zero_point;
};
std::optional<WeightProduct> AsWeightProduct(const Node& node);

// The same, or a convolution without groups, or a lookup in a table. A lookup's `x` is its indices,
// and its `input_size` the number of entries.
std::optional<WeightProduct> AsWeightLayer(const Node& node);

// The product that `output` is, but for a bias, a scale, its layout and a final activation.
std::optional<WeightProduct> HeadOf(Value output);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_WEIGHT_PRODUCTS_H_
