// The file that ONNX Runtime loads as a LoraAdapter.

#ifndef ONNXGRAD_CHECKPOINT_ONNX_ADAPTER_H_
#define ONNXGRAD_CHECKPOINT_ONNX_ADAPTER_H_

#include <vector>

#include "checkpoint/checkpoint.h"

namespace onnxgrad {

// Each tensor is named as the input that it overrides. They are read into memory.
absl::StatusOr<Pieces> WriteOnnxAdapter(const std::vector<StoredTensor>& tensors);

}  // namespace onnxgrad

#endif  // ONNXGRAD_CHECKPOINT_ONNX_ADAPTER_H_
