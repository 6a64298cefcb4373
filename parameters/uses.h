// Who reads a tensor, once the operators that merely rearrange it are seen through.

#ifndef ONNXGRAD_PARAMETERS_USES_H_
#define ONNXGRAD_PARAMETERS_USES_H_

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/graph.h"

namespace onnxgrad {

struct Use {
  const Node* node = nullptr;
  size_t slot = 0;
};

class Uses {
 public:
  explicit Uses(const std::vector<const Node*>& nodes);
  std::vector<Use> Of(Value value) const;

 private:
  absl::flat_hash_map<const ValueDef*, std::vector<Use>> direct_;
};

// Whether that input of the operator is the state with which a recurrent layer starts.
bool IsFirstState(const std::string& op_type, size_t slot);

// Whether the tensor is read as the kernel, matrix, bias or slope of a layer.
bool IsLayerWeight(const Use& use);

// The layer to whose result the tensor is added, or that takes it as its scale or bias; else null.
const Node* LayerOfBias(const Use& use);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_USES_H_
