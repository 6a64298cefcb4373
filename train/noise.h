// A training model holds the key of its noise as an initializer, so that its inputs are the same
// with and without noise. onnxruntime lets a driver override only one that is listed as an input.

#ifndef ONNXGRAD_TRAIN_NOISE_H_
#define ONNXGRAD_TRAIN_NOISE_H_

#include <string>

#include "onnxgrad/runtime.h"

namespace onnxgrad::train {

// Protobuf merges messages that follow each other. So a serialized model gains that input when
// these bytes are appended: `graph { input { name: kNoiseInput, type: int64[2] } }`.
inline std::string NoiseInputAddendum() {
  // The numbers are those of onnx.proto. Each tag, length and number here takes one byte.
  const auto number = [](int field, int value) {
    return std::string{static_cast<char>(field * 8), static_cast<char>(value)};
  };
  const auto message = [](int field, const std::string& content) {
    return std::string{static_cast<char>(field * 8 + 2), static_cast<char>(content.size())} +
           content;
  };
  constexpr int kInt64 = 7;
  const std::string shape = message(/*dim*/ 1, number(/*dim_value*/ 1, 2));
  const std::string tensor = number(/*elem_type*/ 1, kInt64) + message(/*shape*/ 2, shape);
  const std::string type = message(/*tensor_type*/ 1, tensor);
  const std::string input = message(/*name*/ 1, kNoiseInput) + message(/*type*/ 2, type);
  return message(/*graph*/ 7, message(/*input*/ 11, input));
}

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_NOISE_H_
