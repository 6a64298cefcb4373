// Follows a batch of texts that are padded on the right through a graph. A tensor is an example's
// *own* if its elements at real positions follow from that example's real tokens alone: not from
// other examples, from what the padding holds, or from how much padding there is.
//
// Two things are taken for granted: a real token attends to some real token, and a bias of -5000
// or less hides a key.

#ifndef ONNXGRAD_ARTIFACTS_FEATURES_OWN_TOKENS_H_
#define ONNXGRAD_ARTIFACTS_FEATURES_OWN_TOKENS_H_

#include <optional>

#include "ir/graph.h"

namespace onnxgrad {

class OwnTokens {
 public:
  // The mask is [examples, positions], and zero at the padding.
  explicit OwnTokens(Value mask);

  // Whether the dims are [examples], [examples, positions] or none of those, and then fixed ones.
  // Gives how many of the two axes there are.
  std::optional<int> LeadingAxes(Value x) const;

  void AddInput(Value input, std::optional<double> at_padding = std::nullopt);

  // Nodes must come after those that they depend on.
  void Visit(const Node& node);

  bool IsOwn(Value x) const { return Find(x).has_value(); }

  // Whether that holds of all elements, since there are no positions or the padding is a constant.
  bool IsOwnThroughout(Value x) const;

 private:
  enum class Axis : uint8_t { kFixed, kExamples, kPositions, kRows, kOther };  // Rows are both.

  // What an own tensor holds where its last axis of positions is at padding. Without such an axis,
  // what it holds everywhere.
  struct Padding {
    std::optional<double> value;
    bool is_very_low = false;  // Whatever the exact value.

    bool Hides() const;
  };

  // A tensor of indices: `step` times the example's number, and perhaps plus the position.
  struct Counter {
    Dim step = 0;
    bool has_position = false;
  };

  Axis KindOf(const Dim& dim) const;
  Ints AxesOfPositions(Value x) const;
  std::optional<int64_t> AxisOfExamples(Value x) const;
  bool HasPlainAxes(Value x) const;
  bool ReshapeKeepsAxes(Value x, Value y) const;
  bool KeepsAxes(const Node& node, size_t operand, Value y) const;

  std::optional<Padding> Find(Value x) const;
  std::optional<Counter> FindCounter(Value x) const;
  std::optional<Counter> FollowCounter(const Node& node) const;
  std::optional<Padding> Follow(const Node& node, Value y) const;
  std::optional<Padding> FollowLookup(const Node& node) const;
  std::optional<Padding> FollowSlice(const Node& node) const;
  std::optional<Padding> FollowAcrossPositions(const Node& node) const;
  Padding PaddingOfResult(const Node& node, Value y) const;

  Dim batch_;
  Dim length_;
  absl::flat_hash_map<const ValueDef*, Padding> own_;
  absl::flat_hash_map<const ValueDef*, Counter> counters_;
};

// Whether `x` is a check's result, which is zero for any batch. See ZeroIfAll in blocks/guards.h.
bool IsZeroOfCheck(Value x);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_FEATURES_OWN_TOKENS_H_
