// Binds onnxgrad/artifacts.h and onnxgrad/shapes.h.

#include <pybind11/stl/filesystem.h>

#include <chrono>
#include <exception>
#include <map>
#include <string>
#include <utility>

#include "bindings.h"
#include "blocks.h"
#include "onnxgrad/artifacts.h"
#include "onnxgrad/shapes.h"

namespace onnxgrad::python {
namespace {

using Rules = std::map<GradientRegistry::Key, py::object>;

// Taking the GIL can take milliseconds while other threads run, so signals are checked sparingly.
constexpr std::chrono::milliseconds kSignalInterval(50);

// One run of the library without the GIL. An exception from its calls back into Python ends the
// run in an orderly way, and is thrown again afterwards.
class Generation {
 public:
  // The Python objects must outlive this. `loss` and `optimizer` are functions or None.
  Generation(Options options, const Rules& rules, py::handle loss, py::handle optimizer)
      : options_(std::move(options)) {
    options_.on_progress = [this](const Progress&) { return CheckSignals(); };
    for (const auto& [key, rule] : rules) {
      options_.gradients.Add(key.first, key.second, [this, &rule = rule](Backward& node) {
        Grads grads;
        if (InPython([&] { grads = CallRule(rule, node); })) return grads;
        return Grads(node.inputs().size(), node.builder().Fail("a Python rule raised an error"));
      });
    }
    if (!loss.is_none()) {
      options_.custom_loss = [this, loss](Forward& model) {
        Value result;
        if (InPython([&] { result = CallLoss(loss, model); })) return result;
        return model.builder().Fail("a Python function raised an error");
      };
    }
    if (!optimizer.is_none()) {
      options_.custom_optimizer = [this,
                                   optimizer](const Report& report) -> absl::StatusOr<std::string> {
        std::string model;
        if (InPython([&] { model = optimizer(Report(report)).cast<std::string>(); })) return model;
        return absl::CancelledError("a Python function raised an error");
      };
    }
  }
  Generation(const Generation&) = delete;

  Report Run(const std::function<absl::StatusOr<Report>(const Options&)>& generate) {
    absl::StatusOr<Report> report;
    {
      const py::gil_scoped_release release;
      report = generate(options_);
    }
    if (exception_) std::rethrow_exception(exception_);
    if (!report.ok()) Raise(report.status());
    return *std::move(report);
  }

 private:
  // False once any call has thrown.
  bool InPython(const std::function<void()>& call) {
    if (exception_) return false;
    const py::gil_scoped_acquire acquire;
    try {
      call();
    } catch (const std::exception&) {
      exception_ = std::current_exception();
    }
    return !exception_;
  }

  bool CheckSignals() {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_check_) return !exception_;
    next_check_ = now + kSignalInterval;
    return InPython([] {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    });
  }

  Options options_;
  std::exception_ptr exception_;
  std::chrono::steady_clock::time_point next_check_;
};

// Exports the map from each spelling of a choice to the opaque value that Options takes.
template <typename Enum>
void BindChoices(py::module_& module, const char* type, const char* table,
                 const std::map<std::string, Enum>& names) {
  const py::class_<Enum> opaque(module, type);
  module.attr(table) = py::cast(names, py::return_value_policy::copy);
}

void BindOptions(py::module_& module) {
  BindChoices(module, "Target", "TARGETS", TargetNames());
  BindChoices(module, "Loss", "LOSSES", LossNames());
  BindChoices(module, "Reduction", "REDUCTIONS", ReductionNames());
  BindChoices(module, "Optimizer", "OPTIMIZERS", OptimizerNames());
  BindChoices(module, "AdamWMode", "ADAMW_MODES", AdamWModeNames());

  py::class_<Options>(module, "Options")
      .def(py::init<>())
      .def_readwrite("target", &Options::target)
      .def_readwrite("loss", &Options::loss)
      .def_readwrite("loss_model", &Options::loss_model)
      .def_readwrite("loss_input_names", &Options::loss_inputs)
      .def_readwrite("class_axis", &Options::class_axis)
      .def_readwrite("ignore_index", &Options::ignore_index)
      .def_readwrite("label_smoothing", &Options::label_smoothing)
      .def_readwrite("reduction", &Options::reduction)
      .def_readwrite("optimizer", &Options::optimizer)
      .def_readwrite("adamw_mode", &Options::adamw_mode)
      .def_readwrite("betas", &Options::betas)
      .def_readwrite("eps", &Options::eps)
      .def_readwrite("weight_decay", &Options::weight_decay)
      .def_readwrite("momentum", &Options::momentum)
      .def_readwrite("clip_grad_norm", &Options::clip_grad_norm)
      .def_readwrite("bias_correction", &Options::bias_correction)
      .def_readwrite("requires_grad", &Options::requires_grad)
      .def_readwrite("frozen_params", &Options::frozen)
      .def_readwrite("allow_unknown_frozen", &Options::allow_unknown_frozen)
      .def_readwrite("allow_no_parameters", &Options::allow_no_parameters)
      .def_readwrite("allow_input_buffers", &Options::allow_input_buffers)
      .def_readwrite("return_models", &Options::return_models)
      .def_readwrite("additional_output_names", &Options::additional_outputs)
      .def_readwrite("custom_grads", &Options::custom_grads)
      .def_readwrite("stop_gradient", &Options::stop_gradient)
      .def_readwrite("dim", &Options::dims)
      .def_readwrite("opset", &Options::opset)
      .def_readwrite("lora", &Options::lora)
      .def_readwrite("lora_rank", &Options::lora_rank)
      .def_readwrite("lora_alpha", &Options::lora_alpha)
      .def_readwrite("seed", &Options::seed)
      .def_readwrite("recompute", &Options::recompute)
      .def_readwrite("step_model", &Options::step_model)
      .def_readwrite("no_fuse", &Options::no_fuse)
      .def_readwrite("artifact_directory", &Options::output_directory)
      .def_readwrite("prefix", &Options::prefix)
      .def_readwrite("nominal_checkpoint", &Options::nominal_checkpoint)
      .def_readwrite("dry_run", &Options::dry_run);

  py::class_<ShapeOptions>(module, "ShapeOptions")
      .def(py::init<>())
      .def_readwrite("auto_merge", &ShapeOptions::auto_merge)
      .def_readwrite("guess_output_rank", &ShapeOptions::guess_output_rank)
      .def_readwrite("int_max", &ShapeOptions::int_max)
      .def_readwrite("data_directory", &ShapeOptions::data_directory);
}

std::string TargetName(const Report& report) {
  for (const auto& [name, target] : TargetNames()) {
    if (target == report.target) return name;
  }
  return "";
}

void BindReport(py::module_& module) {
  py::class_<Report> report(module, "Report");
  py::class_<Report::Entry>(report, "Entry")
      .def_property_readonly("name", [](const Report::Entry& entry) { return Decode(entry.name); })
      .def_readonly("type", &Report::Entry::type)
      .def_readonly("note", &Report::Entry::note)
      .def_property_readonly("original_name",
                             [](const Report::Entry& entry) { return Decode(entry.original_name); })
      .def_readonly("transposed", &Report::Entry::transposed)
      .def("__repr__", [](const Report::Entry& entry) {
        return Decode(entry.name + ": " + ToString(entry.type));
      });
  py::class_<Report::File>(report, "File")
      .def_readonly("name", &Report::File::name)
      .def_readonly("size", &Report::File::size)
      .def_property_readonly("content",
                             [](const Report::File& file) { return py::bytes(file.content); });
  report.def_property_readonly("target", &TargetName)
      .def_readonly("opset", &Report::opset)
      .def_readonly("dry_run", &Report::dry_run)
      .def_readonly("inputs", &Report::inputs)
      .def_readonly("outputs", &Report::outputs)
      .def_readonly("loss", &Report::loss)
      .def_readonly("class_axis", &Report::class_axis)
      .def_readonly("optimizer", &Report::optimizer)
      .def_readonly("trainable", &Report::trainable)
      .def_readonly("input_gradients", &Report::input_gradients)
      .def_readonly("frozen", &Report::frozen)
      .def_readonly("statistics", &Report::statistics)
      .def_readonly("constants", &Report::constants)
      .def_readonly("step_memory", &Report::step_memory)
      .def_readonly("files", &Report::files)
      .def_readonly("referenced_files", &Report::referenced_files)
      .def_readonly("warnings", &Report::warnings)
      .def("__str__", [](const Report& self) { return Decode(FormatReport(self)); });
}

Report GenerateFromFile(const std::filesystem::path& model, const Options& options,
                        const Rules& rules, py::handle loss, py::handle optimizer) {
  return Generation(options, rules, loss, optimizer).Run([&](const Options& complete) {
    return GenerateArtifacts(model, complete);
  });
}

Report GenerateFromBytes(std::string model, const Options& options, const Rules& rules,
                         py::handle loss, py::handle optimizer,
                         const std::optional<std::filesystem::path>& origin) {
  return Generation(options, rules, loss, optimizer).Run([&](const Options& complete) {
    return GenerateArtifactsFromBytes(std::move(model), complete, origin.value_or(""));
  });
}

py::bytes InferShapesOfBytes(std::string model, const ShapeOptions& options) {
  absl::StatusOr<std::string> annotated;
  {
    const py::gil_scoped_release release;
    annotated = InferShapes(std::move(model), options);
  }
  if (!annotated.ok()) Raise(annotated.status());
  return *annotated;
}

}  // namespace

void BindGeneration(py::module_& module) {
  BindOptions(module);
  BindReport(module);
  BindBlocks(module);
  module.def("generate_from_file", &GenerateFromFile);
  module.def("generate_from_bytes", &GenerateFromBytes);
  module.def("infer_shapes", &InferShapesOfBytes);
  module.def("version", &Version);
}

}  // namespace onnxgrad::python
