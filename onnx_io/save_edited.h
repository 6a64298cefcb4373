// Writes a ModelFile back as it stands, with new elements in some of its tensors.

#ifndef ONNXGRAD_ONNX_IO_SAVE_EDITED_H_
#define ONNXGRAD_ONNX_IO_SAVE_EDITED_H_

#include <functional>
#include <map>
#include <optional>

#include "onnx_io/model_file.h"
#include "onnx_io/save.h"

namespace onnxgrad {

using TensorContents = std::map<const onnx::TensorProto*, TensorPtr>;

struct NewElements {
  TensorContents tensors;
  // Attributes of one float or a list. A list keeps its length, and any floats beyond the tensor's.
  std::map<const onnx::AttributeProto*, TensorPtr> floats;
};

// For a model whose data file gets its name later. The length of each enclosing field depends on
// it.
struct LateFileName {
  Bytes placeholder;
  // Gives a placeholder for the whole field if `content` holds one.
  std::function<std::optional<Bytes>(int number, const Pieces& content)> postpone_field;
};

// External tensors go to `weights`, and inline ones stay inline, unless `moves_inline_tensors` is
// set or they are too large together. No weight is read. It takes the file's proto apart.
absl::StatusOr<Pieces> SaveEdited(ModelFile& file, const NewElements& replaced,
                                  bool moves_inline_tensors, SharedWeights& weights,
                                  const LateFileName* late_name = nullptr);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_SAVE_EDITED_H_
