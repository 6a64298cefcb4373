// Reads a training or eval model of any set back, in the terms of target `standard`.

#ifndef ONNXGRAD_TARGETS_NETWORK_H_
#define ONNXGRAD_TARGETS_NETWORK_H_

#include "onnx_io/import.h"

namespace onnxgrad {

struct Network {
  ImportedModel source;
  // Without gradient buffers, and with an output for each gradient. Where the file records no
  // roles, those of its own ports are unknown.
  Model model;
  Values overwritten;  // The inputs that a BatchNormalization updates in place.
};

// onnxblock's training models are differentiated anew. It changes the file's proto.
absl::StatusOr<Network> ReadNetwork(Arena& arena, const ModelFile::Ptr& file,
                                    const ImportOptions& options = {});

// Adds `<s>_next` for each tensor that is overwritten.
void AddUpdatedStatistics(Arena& arena, Network& network);

// Adds the outputs of the forward model to what an eval model keeps, and returns their names.
absl::StatusOr<std::vector<std::string>> KeepForwardOutputs(const ModelFile& file,
                                                            Network& network);

}  // namespace onnxgrad

#endif  // ONNXGRAD_TARGETS_NETWORK_H_
