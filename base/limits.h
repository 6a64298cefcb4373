// Limits on the input, far above real models. docs/errors.md lists them for users.

#ifndef ONNXGRAD_BASE_LIMITS_H_
#define ONNXGRAD_BASE_LIMITS_H_

#include <cstddef>
#include <cstdint>

namespace onnxgrad {

// Nodes of the input, counted with every function inlined.
inline constexpr size_t kMaxModelNodes = 1'000'000;

// Nodes made in one run: all passes together, including those dropped again.
inline constexpr size_t kMaxBuiltNodes = 12'000'000;

// Subgraphs within subgraphs. Protobuf's own limit of 100 nested messages allows little more.
inline constexpr int kMaxGraphDepth = 24;

// Functions that call functions.
inline constexpr int kMaxCallDepth = 64;

inline constexpr int64_t kMaxRank = 64;

// Elements of a tensor whose values inference follows; this also bounds constant folding.
inline constexpr int64_t kMaxTrackedElements = 128;

// A model's weights go into a data file beyond this total, which leaves room below protobuf's 2
// GiB.
inline constexpr uint64_t kMaxInlineWeightBytes = uint64_t{1800} << 20U;

}  // namespace onnxgrad

#endif  // ONNXGRAD_BASE_LIMITS_H_
