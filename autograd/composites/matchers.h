// How exporters spell functions. Each matcher gets the last node of a spelling, and returns the
// one operator that does the same, or an empty value.

#ifndef ONNXGRAD_AUTOGRAD_COMPOSITES_MATCHERS_H_
#define ONNXGRAD_AUTOGRAD_COMPOSITES_MATCHERS_H_

#include "ir/graph.h"

namespace onnxgrad {

// GELU in both forms, SiLU and QuickGELU.
Value MatchActivation(const Node& node);

// Layer and RMS normalization, with the scale and then the bias.
Value MatchNormalization(const Node& node);

// A LayerNormalization that also gives its statistics, which spares the gradient two reductions.
Value LayerNormWithStatistics(const Values& inputs, const Attributes& attributes);

}  // namespace onnxgrad

#endif  // ONNXGRAD_AUTOGRAD_COMPOSITES_MATCHERS_H_
