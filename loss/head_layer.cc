#include "loss/head_layer.h"

namespace onnxgrad {

Value RealFeatures(Value features, const std::optional<Quantization>& quantization) {
  if (!quantization) return features;
  const Builder builder = features.builder();
  return Op("DequantizeLinear", {features, builder.Scalar(quantization->scale, DType::kFloat32),
                                 builder.Scalar(quantization->zero_point, features.dtype())});
}

Value ApplyHead(Value features, const Pooling& pooling, Value weight, Value bias) {
  const Value x = Pooled(features, pooling);
  return x.rank() == 2 ? Op("Gemm", {x, weight, bias}, {{"transB", 1}})
                       : MatMul(x, Transpose(weight, {1, 0})) + bias;
}

}  // namespace onnxgrad
