// Replays what the fuzzers once found.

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
  using Entries = std::filesystem::directory_iterator;
  for (const auto& folder : Entries(SourcePath("tests/fuzz/findings"))) {
    for (const auto& finding : Entries(folder)) {
      const auto target = targets.at(folder.path().filename());
      EXPECT_TRUE(Succeeds(target(ReadFile(finding)))) << finding;
    }
  }
}

}  // namespace
}  // namespace onnxgrad
