// A training model holds the key of its noise as an initializer, so that its inputs are the same
// with and without noise. onnxruntime lets a driver override only one that is listed as an input.

#ifndef ONNXGRAD_TRAIN_NOISE_H_
#define ONNXGRAD_TRAIN_NOISE_H_

#include <optional>
#include <string>
#include <string_view>

namespace onnxgrad::train {

// The serialized model with that further input, unless it has no noise.
inline std::optional<std::string> WithNoiseInput(std::string_view model) {
  constexpr char kName[] = "onnxgrad.noise_key";
  if (model.find(kName) == std::string_view::npos) return std::nullopt;
  // Protobuf merges messages that follow each other. This one is `graph { input: int64[2] }`.
  return std::string(model) + "\x3a\x22\x5a\x20\x0a\x12" + kName +
         "\x12\x0a\x0a\x08\x08\x07\x12\x04\x0a\x02\x08\x02";
}

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_NOISE_H_
