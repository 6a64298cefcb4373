#include "base/status.h"

#include <exception>
#include <new>
#include <set>

namespace onnxgrad {

void Faults::Add(absl::Status status) {
  if (!status.ok()) faults_.push_back(std::move(status));
}

absl::Status Faults::status() const {
  constexpr size_t kMostShown = 25;
  if (faults_.empty()) return absl::OkStatus();
  std::set<std::string> seen;
  std::string list;
  for (const absl::Status& fault : faults_) {
    const std::string message(fault.message());
    if (seen.insert(message).second && seen.size() <= kMostShown) list += Text("\n- ", message);
  }
  if (seen.size() == 1) return faults_.front();
  if (seen.size() > kMostShown) list += Text("\n- and ", seen.size() - kMostShown, " more");
  return {faults_.front().code(), Text(seen.size(), " faults:", list)};
}

absl::Status Guarded(const std::function<absl::Status()>& body) {
  absl::Status status;
  try {
    status = body();
  } catch (const std::bad_alloc&) {
    status = OverLimit("out of memory; close other programs, or raise the process's memory limit");
  } catch (const std::exception& error) {
    status = absl::InternalError(Text("unexpected failure: ", error.what(), "; please report it"));
  }
  if (status.ok()) return status;
  return {status.code(), Printable(std::string(status.message()), /*is_message=*/true)};
}

}  // namespace onnxgrad
