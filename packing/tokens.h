// The grid of a padded batch, [examples, places], and where tensors have its two axes.

#ifndef ONNXGRAD_PACKING_TOKENS_H_
#define ONNXGRAD_PACKING_TOKENS_H_

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace onnxgrad {

// The examples lie along `batch`, which may have a fixed number of heads for each, and their places
// along `token`. The two are one axis in a tensor of [examples * places] rows. In an operand that
// broadcasts, an axis may have the size 1, or be negative because the operand lacks it.
struct TokenAxes {
  int64_t batch = 0;
  int64_t token = 1;
  int64_t run = 1;  // The positions that each token has there, as when its heads are rows.
};

// Some tokens of the grid, as two int64 lists.
struct ChosenTokens {
  Value examples;
  Value places;
};

class TokenGrid {
 public:
  // The grid of the first two axes of `input`.
  explicit TokenGrid(Value input);

  const Dim& length() const { return length_; }
  Value example_count() const { return example_count_; }  // A list of one, like the next.
  Value place_count() const { return place_count_; }
  Value Examples() const;  // Their numbers, as a column.
  Value Places() const;    // Their numbers, as a list.

  // `x`, broadcast to the grid. And the same for a tensor that has one element for each token.
  Value Spread(Value x) const;
  Value Fold(Value x) const;

  // Nothing unless `x` has both axes, the examples first, and all its other sizes are fixed.
  std::optional<TokenAxes> AxesOf(Value x) const;

  // The number of positions that each example has along an axis of that size, if it is fixed.
  std::optional<int64_t> PerExample(const Dim& size) const;

  // The sizes of `x`, computed from the grid's. Empty if they take more than that.
  Value SizesOf(Value x) const;

  // The axes of each operand, or none for one that all tokens read whole. Nothing unless each token
  // of the node's results follows from the same token of its operands.
  using OperandAxes = std::vector<std::optional<TokenAxes>>;
  std::optional<OperandAxes> AxesOfOperands(const Node& node) const;

  // The next three take only a run of 1.

  // `x` with the chosen tokens along its token axis, as if they were one example.
  Value Select(Value x, TokenAxes axes, const ChosenTokens& chosen) const;

  // The reverse: the tensor like `padded` whose token is the one of `packed` at each `index`.
  Value Unpack(Value packed, Value index, Value padded) const;

  // `x` as [examples, heads, places, features], where each axis may have the size 1. The
  // features are of a fixed size, or one axis.
  Value ByToken(Value x, TokenAxes axes) const;

 private:
  std::optional<OperandAxes> AxesOfBroadcastOperands(const Node& node, TokenAxes axes) const;
  bool KeepsTokens(const Node& node, size_t operand, TokenAxes from, TokenAxes to) const;

  Dim batch_;
  Dim length_;
  Value example_count_;
  Value place_count_;
};

// Whether `x` has that axis, with a size that is not fixed.
bool Varies(Value x, int64_t axis);

// The places, for an axis of `x` that has all places or, as it may turn out, one for all.
Value PlacesWithin(Value x, int64_t axis, Value places, const Dim& length);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PACKING_TOKENS_H_
