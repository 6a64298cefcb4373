// Makes the model train as the calls did that the dynamo exporter recorded, where the nodes alone
// say less: a batch norm in train(), detach(), and an embedding's padding_idx.

#ifndef ONNXGRAD_PARAMETERS_RECORDED_CALLS_H_
#define ONNXGRAD_PARAMETERS_RECORDED_CALLS_H_

#include "onnx_io/import.h"

namespace onnxgrad {

// Before import. The exporter writes each BatchNormalization in inference mode.
void RestoreTrainingMode(onnx::ModelProto& proto);

// After import. Refuses a detach() that cannot be placed, unless `user_stops_gradients`.
absl::Status StopRecordedGradients(Arena& arena, const onnx::ModelProto& proto,
                                   bool user_stops_gradients, ImportedModel& model);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_RECORDED_CALLS_H_
