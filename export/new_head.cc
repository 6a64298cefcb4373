#include "export/new_head.h"

#include "ir/proto.h"
#include "loss/head_layer.h"

namespace onnxgrad {
namespace {

template <typename T>
T HeadSetting(const ExportJob& job, const char* name) {
  return std::get<T>(job.set.manifest.value().head.at(name));
}

}  // namespace

absl::StatusOr<Ports> HeadInputs(const ExportJob& job, const ImportedModel& original) {
  Ports inputs;
  for (const char* key : {"input", "mask"}) {
    const auto name = HeadSetting<std::string>(job, key);
    if (original.values.contains(name)) {
      inputs.push_back(MakePort(name, original.values.at(name), Role::kOutput));
    } else if (inputs.empty() || !name.empty()) {
      return Obstacle("the new head reads a tensor that the original's graph does not name");
    }
  }
  return inputs;
}

absl::StatusOr<Port> AppendHead(const ExportJob& job, const Ports& inputs, Editor& editor) {
  Pooling pooling{HeadSetting<int64_t>(job, "feature_axis")};
  if (const auto pool = HeadSetting<std::string>(job, "pool"); !pool.empty())
    pooling.pool = PoolNames().at(pool);
  std::vector<std::pair<std::string, Type>> operands;
  for (const Port& input : inputs) operands.emplace_back(input.name, input.type);
  // What the cut has dropped may have had the names that the head needs.
  editor.ForgetDroppedNames();
  for (const char* name : {kHeadWeight, kHeadBias}) {
    if (!job.weights.contains(name)) return Obstacle("the checkpoint lacks ", Quote(name));
    const TensorPtr& tensor = job.weights.at(name);
    operands.emplace_back(editor.AddWeight(name, tensor), TypeOf(*tensor));
  }
  const Settings& settings = job.set.manifest.value().head;
  if (inputs.size() > 1) pooling.padding = PaddingFrom(settings, 3 - pooling.feature_axis);
  std::optional<Quantization> quantization;
  if (settings.contains("input_scale")) {
    quantization = {HeadSetting<double>(job, "input_scale"),
                    static_cast<double>(HeadSetting<int64_t>(job, "input_zero_point"))};
  }
  const auto head = [&](const Values& values) {
    if (pooling.padding) pooling.padding->value = values[1];
    const Value features = ExamplesFirst(RealFeatures(values[0], quantization),
                                         HeadSetting<int64_t>(job, "example_axis"));
    return ApplyHead(features, pooling, values.end()[-2], values.back());
  };
  ASSIGN_OR_RETURN(Type type, editor.AppendBlock(operands, head, "new_head/", kHeadOutput));
  onnx::GraphProto& graph = *editor.file().mutable_proto().mutable_graph();
  graph.clear_output();
  graph.add_output()->set_name(kHeadOutput);
  *graph.mutable_output(0)->mutable_type() = TypeToProto(type);
  return Port{.name = kHeadOutput, .value = inputs[0].value, .type = std::move(type)};
}

}  // namespace onnxgrad
