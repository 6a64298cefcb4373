// Writes a set of files into a folder so that no failure loses what was there.

#ifndef ONNXGRAD_BASE_OUTPUT_FOLDER_H_
#define ONNXGRAD_BASE_OUTPUT_FOLDER_H_

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/bytes.h"
#include "onnxgrad/files.h"

namespace onnxgrad {

// Within the output folder: holds the new files until all are complete, then briefly the old ones.
inline constexpr char kStagingFolder[] = ".onnxgrad-staging";

struct OutputFile {
  std::string name;
  Pieces content;
};

// Refuses, without touching anything, if a file would replace one of `inputs` or a folder.
absl::Status CheckOutputFolder(const std::filesystem::path& folder,
                               const std::vector<OutputFile>& files,
                               const std::vector<std::filesystem::path>& inputs);

// When to wait for the disk. Files that can be made again need not outlast a power cut, but the
// files that they replace must not be lost in one.
enum class Sync : uint8_t { kAlways, kIfReplacing };

// Creates the folder if need be. The last file is the manifest: the earlier manifest goes before
// any file is replaced, and the new one comes after all are, so a folder with a manifest is whole.
// A lone file is replaced in one step. A new file gets the permissions of the one that it replaces.
// Earlier files in `renamed` are kept, under their new names.
// Waits for other writers of the folder. A failure, or a cancellation by `on_progress` (which may
// be empty), leaves the folder as it was.
absl::Status WriteOutputFolder(const std::filesystem::path& folder,
                               const std::vector<OutputFile>& files,
                               const std::function<bool(const Progress&)>& on_progress,
                               Sync sync = Sync::kAlways,
                               const std::map<std::string, std::string>& renamed = {});

// The file that `path` stands for, whether it exists or not.
std::filesystem::path FollowLinks(std::filesystem::path path);

// Where the earlier version of `file` lies while its set is being replaced.
std::filesystem::path SetAside(const std::filesystem::path& file);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BASE_OUTPUT_FOLDER_H_
