// --new-head: a fresh linear layer, whose scores are the model's only output.

#ifndef ONNXGRAD_ARTIFACTS_NEW_HEAD_H_
#define ONNXGRAD_ARTIFACTS_NEW_HEAD_H_

#include "artifacts/generation.h"
#include "loss/pooling.h"

namespace onnxgrad {

inline constexpr char kHeadWeight[] = "new_head.weight";
inline constexpr char kHeadBias[] = "new_head.bias";
inline constexpr char kHeadOutput[] = "logits";

// The pass. It describes the head in the manifest, for the export.
absl::Status AddNewHead(Generation& g);

// How a statically quantized model stores its features as integers.
struct Quantization {
  double scale = 1;
  double zero_point = 0;
};
Value RealFeatures(Value features, const std::optional<Quantization>& quantization);

// `weight` is [classes, features].
Value ApplyHead(Value features, const Pooling& pooling, Value weight, Value bias);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_NEW_HEAD_H_
