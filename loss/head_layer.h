// What --new-head computes, in the artifacts and in the tuned model.

#ifndef ONNXGRAD_LOSS_HEAD_LAYER_H_
#define ONNXGRAD_LOSS_HEAD_LAYER_H_

#include <optional>

#include "loss/pooling.h"

namespace onnxgrad {

inline constexpr char kHeadWeight[] = "new_head.weight";
inline constexpr char kHeadBias[] = "new_head.bias";
inline constexpr char kHeadOutput[] = "logits";

// How a statically quantized model stores its features as integers.
struct Quantization {
  double scale = 1;
  double zero_point = 0;
};
Value RealFeatures(Value features, const std::optional<Quantization>& quantization);

// `weight` is [classes, features].
Value ApplyHead(Value features, const Pooling& pooling, Value weight, Value bias);

}  // namespace onnxgrad

#endif  // ONNXGRAD_LOSS_HEAD_LAYER_H_
