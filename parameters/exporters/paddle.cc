// Paddle names each parameter "<layer>.w_<n>" or "<layer>.b_<n>", and Paddle2ONNX each number that
// it adds itself "helper.constant.<n>". It often leaves the producer's name empty.

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "parameters/exporter.h"
#include "parameters/names.h"

namespace onnxgrad {
namespace {

void ReadPaddle(const ExportedFile& file, ExportRecord& record) {
  for (const Initializer& initializer : file.model.initializers) {
    const std::string& name = initializer.value.def()->name;
    const std::string leaf = LeafOf(name);
    const bool is_numbered = leaf != name && leaf.size() > 2 && absl::ascii_isdigit(leaf[2]);
    if (record.Of(initializer.value).is_parameter) continue;
    if (absl::StrContains(name, "helper.constant."))
      record.weights[initializer.value.def()].is_parameter = false;
    if (is_numbered && (leaf.starts_with("w_") || leaf.starts_with("b_")))
      record.weights[initializer.value.def()].is_parameter = true;
  }
}

}  // namespace

Exporter PaddleExporter() { return {ReadPaddle}; }

}  // namespace onnxgrad
