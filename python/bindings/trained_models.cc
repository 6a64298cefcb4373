// Binds onnxgrad/convert.h and onnxgrad/export.h.

#include <pybind11/stl/filesystem.h>

#include "bindings.h"
#include "interruptible.h"
#include "onnxgrad/convert.h"
#include "onnxgrad/export.h"

namespace onnxgrad::python {
namespace {

namespace fs = std::filesystem;

py::object Convert(const std::variant<py::bytes, fs::path>& source,
                   const std::vector<std::pair<std::string, Type>>& trainable, bool predicts) {
  Conversion conversion{.trainable = trainable, .predicts = predicts};
  if (const auto* content = std::get_if<py::bytes>(&source)) {
    conversion.content = *content;
  } else {
    conversion.path = std::get<fs::path>(source);
  }
  absl::StatusOr<std::optional<ConvertedModel>> converted;
  RunInterruptibly([&](const OnProgress&) {
    converted = ConvertModel(std::move(conversion));
    return converted.status();
  });
  if (!converted->has_value()) return py::none();
  const auto& [model, folder] = **converted;
  return py::make_tuple(py::bytes(model), folder.empty() ? std::nullopt : std::optional(folder));
}

ExportReport Export(const fs::path& artifacts, const fs::path& output, ExportOptions options,
                    const CheckpointState* state) {
  absl::StatusOr<ExportReport> report;
  options.state = state;
  RunInterruptibly([&](const OnProgress& on_progress) {
    options.on_progress = on_progress;
    report = ExportModel(artifacts, output, options);
    return report.status();
  });
  return *std::move(report);
}

}  // namespace

void BindTrainedModels(py::module_& module) {
  py::enum_<ExportFormat>(module, "ExportFormat")
      .value("ONNX", ExportFormat::kOnnx)
      .value("PEFT", ExportFormat::kPeft)
      .value("ONNX_ADAPTER", ExportFormat::kOnnxAdapter);
  py::class_<ExportOptions>(module, "ExportOptions")
      .def(py::init<>())
      .def_readwrite("checkpoint", &ExportOptions::checkpoint)
      .def_readwrite("output_names", &ExportOptions::output_names)
      .def_readwrite("prefix", &ExportOptions::prefix)
      .def_readwrite("keep_adapters", &ExportOptions::keep_adapters)
      .def_readwrite("external_data", &ExportOptions::external_data)
      .def_readwrite("model", &ExportOptions::model)
      .def_readwrite("format", &ExportOptions::format);
  py::class_<ExportReport>(module, "ExportReport")
      .def_readonly("checkpoint", &ExportReport::checkpoint)
      .def_readonly("inputs", &ExportReport::inputs)
      .def_readonly("outputs", &ExportReport::outputs)
      .def_readonly("files", &ExportReport::files)
      .def_property_readonly("warnings",
                             [](const ExportReport& self) { return Reworded(self.warnings); });
  module.def("convert_to_standard", &Convert, py::arg("model"), py::arg("trainable"),
             py::arg("predicts") = false);
  module.def("export_model", &Export);
}

}  // namespace onnxgrad::python
