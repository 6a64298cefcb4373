// Reads the manifest.json of a set of artifacts. docs/artifacts.md describes its fields.

#ifndef ONNXGRAD_MANIFEST_H_
#define ONNXGRAD_MANIFEST_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxgrad/artifacts.h"
#include "onnxgrad/roles.h"

#pragma GCC visibility push(default)
namespace onnxgrad {

// The fields of a loss, an optimizer or the adapters, which differ from one kind to the next.
using Setting =
    std::variant<std::monostate, bool, int64_t, double, std::string, Ints, std::vector<double>>;
using Settings = std::map<std::string, Setting>;

struct Manifest {
  struct ModelInfo : Signature {
    std::string file;
    int ir_version = 0;
  };

  std::string generator;
  Target target = Target::kOrt;
  int opset = 0;
  Settings loss;
  Settings optimizer;
  Settings lora;  // Empty without adapters.
  std::vector<std::string> stop_gradient;
  std::string checkpoint;
  std::vector<Report::Entry> trainable;
  std::vector<Report::Entry> frozen;
  std::vector<Report::Entry> statistics;
  std::vector<Report::Entry> constants;
  std::map<std::string, ModelInfo>
      models;  // "training", "eval", and perhaps "optimizer" and "step".
  std::vector<PortInfo> forward_outputs;
  std::vector<Report::File> files;
  std::vector<Report::File> referenced_files;
};

// Error codes are those of GenerateArtifacts.
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& path);

}  // namespace onnxgrad
#pragma GCC visibility pop

#endif  // ONNXGRAD_MANIFEST_H_
