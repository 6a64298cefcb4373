// Lays the tokens that a batch needs into one row, each distinct one once. The training model does
// that in each step. The attention mask only suggests what may be left out: the model's own biases
// confirm it, or else the row holds every token of the grid.

#ifndef ONNXGRAD_PACKING_LAYOUT_H_
#define ONNXGRAD_PACKING_LAYOUT_H_

#include <vector>

#include "autograd/tiling/attention_pattern.h"
#include "packing/tokens.h"

namespace onnxgrad {

// A tensor that the packed nodes read token by token.
struct TokenSource {
  Value value;
  TokenAxes axes;
};

struct LayoutRequest {
  Value needed;   // A bool for each token of the grid.
  Value is_real;  // The same from the attention mask, if there is one.
  std::vector<TokenSource> sources;
  std::vector<const AttentionPattern*> attentions;
  bool may_share = true;  // False if equal values do not prove that two tokens are the same.
};

// For each packed token, the first and the last packed token that it attends to.
struct KeyRange {
  Value first;
  Value last;
};

struct Layout {
  ChosenTokens tokens;  // In the order of the row.
  Value index;          // The place in the row of each token of the grid; -1 if it is left out.
  Value membership;     // float32 [examples, row]: 0 at the example's tokens, and else -infinity.
  std::vector<KeyRange> keys;  // For each attention.
};

Layout LayOutTokens(const TokenGrid& grid, const LayoutRequest& request);

// The axes of the examples and the queries, in what an attention's masks and steps read.
TokenAxes AxesOfMask(Value mask);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PACKING_LAYOUT_H_
