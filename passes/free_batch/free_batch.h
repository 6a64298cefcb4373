// --free-batch: makes a model with a fixed batch size take any.

#ifndef ONNXGRAD_PASSES_FREE_BATCH_FREE_BATCH_H_
#define ONNXGRAD_PASSES_FREE_BATCH_FREE_BATCH_H_

#include <string>

#include "onnx_io/model_file.h"

namespace onnxgrad {

// Edits the file's proto, so that generation and export see the same model. Refuses it unless each
// example provably gives what it gives alone. If `head_input` names a tensor, the model ends there.
absl::Status FreeBatch(const ModelFile::Ptr& file, const std::string& head_input);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PASSES_FREE_BATCH_FREE_BATCH_H_
