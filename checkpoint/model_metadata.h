// Reads a model's metadata_props without ONNX, and compares those of a set's models.

#ifndef ONNXGRAD_CHECKPOINT_MODEL_METADATA_H_
#define ONNXGRAD_CHECKPOINT_MODEL_METADATA_H_

#include <map>
#include <string>

#include "base/bytes.h"

namespace onnxgrad {

using ModelMetadata = std::map<std::string, std::string>;

// It passes over the graph, so the cost does not grow with the model. `label` is for the error.
absl::StatusOr<ModelMetadata> MetadataOf(const Bytes& model, const std::string& label);

// Refuses a model of that `kind` whose value under kSetKey is not the training model's.
absl::Status CheckSameSet(const std::string& kind, const std::string& set,
                          const std::string& training_set);

}  // namespace onnxgrad

#endif  // ONNXGRAD_CHECKPOINT_MODEL_METADATA_H_
