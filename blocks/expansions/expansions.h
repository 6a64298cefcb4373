// Operators rewritten in simpler ones. An expansion serves three ends: an operator without a rule
// is differentiated through it, one that the target lacks is replaced by it, and one that ONNX
// does not know gets its shapes from it.

#ifndef ONNXGRAD_BLOCKS_EXPANSIONS_EXPANSIONS_H_
#define ONNXGRAD_BLOCKS_EXPANSIONS_EXPANSIONS_H_

#include <map>
#include <string>
#include <utility>

#include "onnxgrad/builder.h"

namespace onnxgrad {

// Returns the node's outputs, in order. Surplus ones are dropped, and an empty one is a fault only
// if the node has that output. The outputs' types may not be known yet, so `n.y(i)` tells only
// whether one is present. A variant that it cannot express is refused with `n.builder().Fail`.
//
// An ai.onnx node has passed its schema's checks of counts, types and attribute names. A vendor's
// has passed none, and neither's ranks are known for certain.
using Expansion = Values (*)(const NodeView& n);

// By domain and op_type.
using Expansions = std::map<std::pair<std::string, std::string>, Expansion>;

const Expansions& AllExpansions();

// Expands the node as if it were that operator of that domain, with these inputs.
Values ExpandAs(const NodeView& n, const std::string& domain, const std::string& op_type,
                Values inputs);

// One per family.
void AddBasicExpansions(Expansions& table);
void AddNormExpansions(Expansions& table);
void AddLossExpansions(Expansions& table);
void AddQuantizedExpansions(Expansions& table);
void AddScanExpansions(Expansions& table);
void AddRecurrentExpansions(Expansions& table);
void AddSamplingExpansions(Expansions& table);
void AddRegionExpansions(Expansions& table);
void AddFusedExpansions(Expansions& table);
void AddFusedAttentionExpansions(Expansions& table);
void AddMlFeatureExpansions(Expansions& table);
void AddMlPredictorExpansions(Expansions& table);
void AddKernelExpansions(Expansions& table);
void AddBarrierExpansion(Expansions& table);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_EXPANSIONS_EXPANSIONS_H_
