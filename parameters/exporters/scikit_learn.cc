// scikit-learn's converters name what a linear model or a network has learnt "coef..." and
// "intercept...". Their other tensors were fitted to the data, as a scaler's or a PCA's are.

#include "absl/strings/match.h"
#include "parameters/exporter.h"

namespace onnxgrad {
namespace {

void ReadScikitLearn(const ExportedFile& file, ExportRecord& record) {
  if (file.proto.producer_name() != "skl2onnx") return;
  for (const Initializer& initializer : file.model.initializers) {
    const std::string& name = initializer.value.def()->name;
    record.weights[initializer.value.def()].is_parameter =
        absl::StrContains(name, "coef") || absl::StrContains(name, "intercept");
  }
}

}  // namespace

Exporter ScikitLearnExporter() { return {ReadScikitLearn}; }

}  // namespace onnxgrad
