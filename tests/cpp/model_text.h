// Small models for the tests.

#ifndef ONNXGRAD_TESTS_CPP_MODEL_TEXT_H_
#define ONNXGRAD_TESTS_CPP_MODEL_TEXT_H_

#include <string>
#include <utility>

#include "base/text.h"
#include "onnx/defs/parser.h"
#include "tests/cpp/testing.h"

namespace onnxgrad {

inline constexpr char kImports[] = R"(opset_import: ["": 21, "local": 1])";

// A model from ONNX text. The inputs whose names start with "w" become weights.
inline onnx::ModelProto Parse(const std::string& text) {
  onnx::ModelProto model;
  const std::string whole = Text("<ir_version: 10, ", kImports, ">\n", text);
  const auto status = onnx::OnnxParser::Parse(model, whole.c_str());
  EXPECT_TRUE(status.IsOK()) << status.ErrorMessage();
  onnx::GraphProto& graph = *model.mutable_graph();
  for (const onnx::ValueInfoProto& input : std::exchange(*graph.mutable_input(), {})) {
    if (!input.name().starts_with('w')) {
      *graph.add_input() = input;
      continue;
    }
    onnx::TensorProto& weight = *graph.add_initializer();
    weight.set_name(input.name());
    weight.set_data_type(onnx::TensorProto::FLOAT);
    int64_t count = 1;
    for (const auto& dim : input.type().tensor_type().shape().dim()) {
      weight.add_dims(dim.dim_value());
      count *= dim.dim_value();
    }
    for (int64_t i = 0; i < count; ++i) weight.add_float_data(static_cast<float>(i) + 0.5F);
  }
  return model;
}

}  // namespace onnxgrad

#endif  // ONNXGRAD_TESTS_CPP_MODEL_TEXT_H_
