// Writes Pieces to disk in bounded memory.

#ifndef ONNXGRAD_BASE_FILE_WRITER_H_
#define ONNXGRAD_BASE_FILE_WRITER_H_

#include <cstdint>
#include <filesystem>
#include <functional>

#include "absl/status/status.h"
#include "base/bytes.h"

namespace onnxgrad {

// Creates `path`, which must not exist. With `sync`, it returns once the content is on the disk.
// Errors call the file `shown`. `on_written` gets the size of each chunk, and stops the writing by
// failing.
absl::Status WriteNewFile(const std::filesystem::path& path, const std::filesystem::path& shown,
                          const Pieces& content, bool sync,
                          const std::function<absl::Status(uint64_t)>& on_written);

// The error for a system call that failed with `error_number`, with the remedy that fits it.
absl::Status CannotWrite(const std::filesystem::path& shown, int error_number);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BASE_FILE_WRITER_H_
