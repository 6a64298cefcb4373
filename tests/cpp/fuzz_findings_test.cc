// Keeps the fuzz targets working, and replays what they found.

#include <map>

#include "tests/cpp/testing.h"
#include "tests/fuzz/targets.h"

namespace onnxgrad {
namespace {

TEST(FuzzFindings, StayFixed) {
  const std::map<std::string, absl::Status (*)(const std::string&)> targets = {
      {"model_loader", FuzzModelLoader},
      {"ort_checkpoint", FuzzOrtCheckpoint},
      {"pipeline", FuzzPipeline},
      {"safetensors", FuzzSafetensors}};
  for (const auto& [name, target] : targets) {
    EXPECT_TRUE(Succeeds(target(""))) << name;
    EXPECT_TRUE(Succeeds(target(std::string(64, '\xff')))) << name;
    std::error_code none_so_far;
    for (const auto& finding : std::filesystem::directory_iterator(
             SourcePath("tests/fuzz/findings/" + name), none_so_far)) {
      EXPECT_TRUE(Succeeds(target(ReadFile(finding)))) << finding;
    }
  }
}

}  // namespace
}  // namespace onnxgrad
