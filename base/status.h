// Propagation of errors, and the constructor of each kind of refusal (see onnxgrad/artifacts.h).

#ifndef ONNXGRAD_BASE_STATUS_H_
#define ONNXGRAD_BASE_STATUS_H_

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/text.h"

#define RETURN_IF_ERROR(expression)                           \
  do {                                                        \
    if (absl::Status failure = (expression); !failure.ok()) { \
      return failure;                                         \
    }                                                         \
  } while (false)

#define ONNXGRAD_PASTE_EXPANDED(a, b) a##b
#define ONNXGRAD_PASTE(a, b) ONNXGRAD_PASTE_EXPANDED(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSIGN_OR_RETURN(target, expression)             \
  auto ONNXGRAD_PASTE(result_, __LINE__) = (expression); \
  if (!ONNXGRAD_PASTE(result_, __LINE__).ok()) {         \
    return ONNXGRAD_PASTE(result_, __LINE__).status();   \
  }                                                      \
  target = *std::move(ONNXGRAD_PASTE(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace onnxgrad {

absl::Status BadOption(const auto&... parts) { return absl::InvalidArgumentError(Text(parts...)); }
absl::Status UnknownName(const auto&... parts) { return absl::NotFoundError(Text(parts...)); }
absl::Status BadFile(const auto&... parts) { return absl::DataLossError(Text(parts...)); }
absl::Status Refusal(const auto&... parts) { return absl::FailedPreconditionError(Text(parts...)); }
absl::Status BadRule(const auto&... parts) { return absl::UnimplementedError(Text(parts...)); }
absl::Status OverLimit(const auto&... parts) {
  return absl::ResourceExhaustedError(Text(parts...));
}
absl::Status IoError(const auto&... parts) { return absl::UnavailableError(Text(parts...)); }

// Gathers the faults of one stage, so that the user learns of all of them at once.
class Faults {
 public:
  void Add(absl::Status status);
  bool empty() const { return faults_.empty(); }
  size_t size() const { return faults_.size(); }
  void Truncate(size_t size) { faults_.resize(size); }

  // One status, with the code of the first fault.
  absl::Status status() const;

 private:
  std::vector<absl::Status> faults_;
};

// Runs an entry point: what libraries throw becomes a status, and its message is safe to print.
absl::Status Guarded(const std::function<absl::Status()>& body);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BASE_STATUS_H_
