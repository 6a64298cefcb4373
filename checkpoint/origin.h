// Tells whether a checkpoint belongs to a model, and whether it has been trained.

#ifndef ONNXGRAD_CHECKPOINT_ORIGIN_H_
#define ONNXGRAD_CHECKPOINT_ORIGIN_H_

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "onnxgrad/artifacts.h"

namespace onnxgrad {

inline constexpr uint64_t kLargestUnsampled = uint64_t{64} << 10U;

// Two hashes of each tensor's name, type, shape and elements, in 16 hex digits each. The second
// covers every byte. The first takes only samples of a tensor above that size, and is all that
// version 0.2 stored.
absl::StatusOr<std::string> Fingerprint(const std::vector<StoredTensor>& tensors);

// Compares the digits that both have. An empty one matches none.
bool SameFingerprint(const std::string& a, const std::string& b);

// Whether the tensors still have the values that generation gave them.
bool IsMarkedUntrained(const Checkpoint& checkpoint);

// The text for kOriginKey; "" if there is nothing to agree on. `lora_scale` is alpha / rank.
// It also carries the original names of the `stored` tensors, so that a checkpoint knows them.
absl::StatusOr<std::string> FormatOrigin(const std::vector<StoredTensor>& frozen,
                                         std::optional<double> lora_scale,
                                         const std::vector<Report::Entry>& stored);

// The Fingerprint of each frozen tensor in such a text, by name.
absl::StatusOr<std::map<std::string, std::string>> FrozenFingerprints(const std::string& origin);

// As its namesake in onnxgrad/checkpoint.h.
absl::StatusOr<std::vector<std::string>> CheckOrigin(const Checkpoint& checkpoint,
                                                     const std::string& model_origin,
                                                     const std::set<std::string>& used);

}  // namespace onnxgrad

#endif  // ONNXGRAD_CHECKPOINT_ORIGIN_H_
