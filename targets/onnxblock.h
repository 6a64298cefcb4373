// What is particular to the models that ONNX Runtime's onnxblock wrote.

#ifndef ONNXGRAD_TARGETS_ONNXBLOCK_H_
#define ONNXGRAD_TARGETS_ONNXBLOCK_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "onnx/onnx_pb.h"

namespace onnxgrad {

// Its backward pass needs kernels that only onnxruntime-training has.
bool IsOnnxblockTrainingModel(const onnx::ModelProto& model);

// Leaves the forward pass and the loss, in ordinary operators. All inputs stay.
absl::Status CutOffBackwardPass(onnx::ModelProto& model);

// Makes one of its models mean to any runtime what it means to its own. Returns whether it changed.
bool MendOnnxblockModel(onnx::ModelProto& model);

// The tensors that its loss reads from the network or from added layers, or else the graph's
// outputs.
std::vector<std::string> OutputsBeforeLoss(const onnx::GraphProto& graph);

}  // namespace onnxgrad

#endif  // ONNXGRAD_TARGETS_ONNXBLOCK_H_
