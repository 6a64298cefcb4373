// Switches the nodes of a proto to inference mode, as passes/eval_mode.h does those of the IR.

#ifndef ONNXGRAD_EXPORT_INFERENCE_MODE_H_
#define ONNXGRAD_EXPORT_INFERENCE_MODE_H_

#include "onnx_io/import.h"

namespace onnxgrad {

// `imported` is the same model. A node that is in inference mode already stays as it is.
void ToInferenceMode(onnx::ModelProto& model, const ImportedModel& imported);

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_INFERENCE_MODE_H_
