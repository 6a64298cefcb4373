// Makes one model of an encoder and its decoder, which Optimum exports as two files.

#ifndef ONNXGRAD_PARAMETERS_SEVERAL_FILES_JOIN_H_
#define ONNXGRAD_PARAMETERS_SEVERAL_FILES_JOIN_H_

#include <vector>

#include "onnx_io/model_file.h"

namespace onnxgrad {

// The model that trains. That is `model` alone, unless one of `others` takes its results as
// "encoder_hidden_states". Then the first such decoder's inputs "input_ids" and "attention_mask"
// get the prefix "decoder_", and its outputs are the model's. The files given stay as they are.
absl::StatusOr<ModelFile::Ptr> JoinFiles(ModelFile& model,
                                         const std::vector<ModelFile::Ptr>& others);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_SEVERAL_FILES_JOIN_H_
