// Serializes a model whose large weights stay in the files that they were read from.

#ifndef ONNXGRAD_ONNX_IO_SAVE_IN_PLACE_H_
#define ONNXGRAD_ONNX_IO_SAVE_IN_PLACE_H_

#include <filesystem>

#include "onnx_io/save.h"
#include "onnxgrad/convert.h"

namespace onnxgrad {

// `origin` is the model file that the weights came from. Those that it holds itself are a range of
// a file like any other, so it then serves as a data file.
absl::StatusOr<ConvertedModel> SaveInPlace(Model model, const SaveOptions& options,
                                           const std::filesystem::path& origin);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_SAVE_IN_PLACE_H_
