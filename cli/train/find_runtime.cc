#include "find_runtime.h"

#include <dlfcn.h>

#include <array>
#include <climits>
#include <cstdio>
#include <filesystem>
#include <optional>

#include "base/status.h"
#include "onnxgrad/train.h"

namespace onnxgrad::cli {
namespace {

namespace fs = std::filesystem;

// It imports nothing from the working directory, nor onnxruntime itself, which is slow.
constexpr char kAskPython[] = R"(python3 -c 'import sys
sys.path = [entry for entry in sys.path if entry]
import importlib.util
print(importlib.util.find_spec("onnxruntime").origin, end="")' 2>/dev/null)";

// `package` is the folder of onnxruntime's Python package.
std::optional<std::string> InWheel(const fs::path& package) {
  std::error_code absent;
  for (const fs::directory_entry& file : fs::directory_iterator(package / "capi", absent)) {
    if (file.path().filename().string().starts_with("libonnxruntime.")) return file.path();
  }
  return std::nullopt;
}

std::optional<std::string> BesideOurWheel() {
  Dl_info ours = {};
  if (dladdr(reinterpret_cast<void*>(&OnnxgradLoadRuntime), &ours) == 0) return std::nullopt;
  return InWheel(fs::path(ours.dli_fname).parent_path().parent_path() / "onnxruntime");
}

std::optional<std::string> OfTheSystem() {
  for (const char* name : {"libonnxruntime.so.1", "libonnxruntime.so"}) {
    if (dlopen(name, RTLD_NOW | RTLD_LOCAL) != nullptr) return name;
  }
  return std::nullopt;
}

std::optional<std::string> OfPython() {
  FILE* const python = popen(kAskPython, "r");
  if (python == nullptr) return std::nullopt;
  std::array<char, PATH_MAX> answer = {};
  const std::string origin(answer.data(), std::fread(answer.data(), 1, answer.size(), python));
  return pclose(python) == 0 ? InWheel(fs::path(origin).parent_path()) : std::nullopt;
}

}  // namespace

absl::StatusOr<std::string> FindRuntime() {
  for (const auto find : {BesideOurWheel, OfTheSystem, OfPython}) {
    if (const std::optional<std::string> found = find()) return *found;
  }
  return IoError("onnxruntime is not installed: there is no libonnxruntime beside this program, ",
                 "among the system's libraries, or in python3's packages. Install 1.20 or later, ",
                 "as with `pip install onnxruntime`, or name the library with --runtime FILE.");
}

}  // namespace onnxgrad::cli
