// Puts trained adapters into the original graph.

#ifndef ONNXGRAD_EXPORT_GRAFT_H_
#define ONNXGRAD_EXPORT_GRAFT_H_

#include <cstdint>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "export/editor.h"
#include "export/trained_weights.h"

namespace onnxgrad {

enum class AdapterForm : uint8_t {
  kMerged,      // Into each float weight that no other reader needs as it is; else as nodes.
  kNodes,       // Beside the layers.
  kSwitchable,  // As nodes whose matrices are inputs, and zero unless a run overrides them.
};

// Adapts every layer that `roots` depend on. Returns the overrides of kSwitchable.
absl::StatusOr<std::vector<StoredTensor>> ApplyAdapters(Editor& editor, Formulas& formulas,
                                                        const Values& roots,
                                                        const std::vector<TrainedAdapter>& adapters,
                                                        double scale, AdapterForm form);

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_GRAFT_H_
