// The loss of two_heads.py in C++.
//
//   custom_loss_example MODEL.onnx OUTPUT_DIR

#include <onnxgrad/artifacts.h>
#include <onnxgrad/blocks.h>

#include <iostream>

namespace {

using onnxgrad::Value;

Value TwoHeadLoss(onnxgrad::Forward& model) {
  const Value scores = model.output(0);
  const Value depth = model.output(1);
  // One statement each, as the artifacts take their inputs in the order of these calls.
  const Value labels = model.LabelsFor("labels", scores);
  const Value true_depth = model.InputLike("true_depth", depth);
  const Value confidence = model.InputLike("confidence", depth);
  const Value errors = L1Loss(depth, true_depth, onnxgrad::Reduction::kNone);
  return CrossEntropyLoss(scores, labels) + 0.1 * MeanAll(confidence * errors);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: custom_loss_example MODEL.onnx OUTPUT_DIR\n";
    return 2;
  }
  onnxgrad::Options options;
  options.target = onnxgrad::Target::kStandard;
  options.custom_loss = TwoHeadLoss;
  options.output_directory = argv[2];

  const absl::StatusOr<onnxgrad::Report> report = onnxgrad::GenerateArtifacts(argv[1], options);
  if (!report.ok()) {
    std::cerr << report.status().message() << '\n';
    return 1;
  }
  std::cout << onnxgrad::FormatReport(*report);
}
