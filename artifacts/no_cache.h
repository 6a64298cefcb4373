// --no-cache: reads a decoder that was exported for generating, so that it takes whole sequences.

#ifndef ONNXGRAD_ARTIFACTS_NO_CACHE_H_
#define ONNXGRAD_ARTIFACTS_NO_CACHE_H_

#include "onnx_io/import.h"

namespace onnxgrad {

// Whether the input holds keys or values of earlier tokens.
bool IsCacheInput(const Port& input);

// The cache is empty and its outputs are gone, and the positions count from zero. That is right for
// padding on the right, and the graph fails at run time on any other.
absl::StatusOr<ImportedModel> ImportWithoutCache(Arena& arena, const ModelFile::Ptr& file,
                                                 ImportOptions options);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_NO_CACHE_H_
