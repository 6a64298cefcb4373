// Mixtures of experts: com.microsoft's MoE and QMoE.

#ifndef ONNXGRAD_BLOCKS_EXPANSIONS_EXPERTS_H_
#define ONNXGRAD_BLOCKS_EXPANSIONS_EXPERTS_H_

#include "blocks/expansions/expansions.h"

namespace onnxgrad {

void AddExpertExpansions(Expansions& table);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_EXPANSIONS_EXPERTS_H_
