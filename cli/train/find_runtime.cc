#include "find_runtime.h"

#include <filesystem>
#include <optional>
#include <set>

#include "../process.h"
#include "base/platform.h"
#include "base/status.h"

namespace onnxgrad::cli {
namespace {

namespace fs = std::filesystem;

std::set<fs::path> EntriesOf(const fs::path& folder) {
  std::error_code absent;
  return {fs::directory_iterator(folder, absent), fs::directory_iterator()};
}

// The library in onnxruntime's wheel, if pip has installed that along with the folder's programs.
std::optional<std::string> BesidePrograms(const fs::path& programs) {
  const fs::path prefix = programs / "..";
  std::vector<fs::path> package_folders = {prefix};  // As with pip install --target.
  for (const char* lib : {"lib", "lib64"}) {
    for (const fs::path& python : EntriesOf(prefix / lib)) {
      if (!python.filename().string().starts_with("python")) continue;
      for (const char* name : {"site-packages", "dist-packages"})
        package_folders.push_back(python / name);
    }
  }
  for (const fs::path& packages : package_folders) {
    for (const fs::path& file : EntriesOf(packages / "onnxruntime" / "capi")) {
      if (file.filename().string().starts_with("libonnxruntime.")) return file.string();
    }
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::string> FindRuntime() {
  for (const fs::path& folder : ProgramFolders()) {
    if (const std::optional<std::string> found = BesidePrograms(folder)) return *found;
  }
  for (const char* name : {"libonnxruntime.so.1", "libonnxruntime.so"}) {
    if (std::string error; LoadFunction(name, "OrtGetApiBase", error) != nullptr) return name;
  }
  return IoError(
      "onnxruntime is not installed: there is no libonnxruntime in the Python ",
      "environment of this program or of PATH, or among the system's libraries. Install ",
      "1.20 or later, as with `pip install onnxruntime`, or name the library with ",
      "--runtime FILE.");
}

}  // namespace onnxgrad::cli
