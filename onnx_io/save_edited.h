// Writes a ModelFile back as it stands, with new elements in some of its tensors.

#ifndef ONNXGRAD_ONNX_IO_SAVE_EDITED_H_
#define ONNXGRAD_ONNX_IO_SAVE_EDITED_H_

#include <map>

#include "onnx_io/model_file.h"
#include "onnx_io/save.h"

namespace onnxgrad {

using TensorContents = std::map<const onnx::TensorProto*, TensorPtr>;

// External tensors go to `weights`, and inline ones stay inline, unless `moves_inline_tensors` is
// set or they are too large together. No weight is read. It takes the file's proto apart.
absl::StatusOr<Pieces> SaveEdited(ModelFile& file, const TensorContents& replaced,
                                  bool moves_inline_tensors, SharedWeights& weights);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_SAVE_EDITED_H_
