// Custom gradients in C++, for the model of make_model.py.
//
//   custom_gradients MODEL.onnx OUTPUT_DIR

#include <onnxgrad/artifacts.h>

#include <iostream>

namespace {

using onnxgrad::Backward;
using onnxgrad::Grads;
using onnxgrad::Value;

// The inverse of a matrix, an operator that onnxgrad does not know.
Grads InverseGrad(Backward& n) {
  const Value transposed = Transpose(n.y(), {1, 0});
  return {-MatMul(MatMul(transposed, n.dy()), transposed)};
}

// Round is flat, so nothing before it would train. This estimator treats it as the identity.
Grads StraightThrough(Backward& n) { return {n.dy()}; }

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: custom_gradients MODEL.onnx OUTPUT_DIR\n";
    return 2;
  }
  onnxgrad::Options options;
  options.target = onnxgrad::Target::kStandard;
  options.loss = onnxgrad::LossType::kMse;
  options.output_directory = argv[2];
  options.gradients.Add("com.microsoft", "Inverse", InverseGrad);
  options.gradients.Add("Round", StraightThrough);

  const absl::StatusOr<onnxgrad::Report> report = onnxgrad::GenerateArtifacts(argv[1], options);
  if (!report.ok()) {
    std::cerr << report.status().message() << '\n';
    return 1;
  }
  std::cout << onnxgrad::FormatReport(*report);
}
