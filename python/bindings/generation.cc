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
#include "onnxgrad/inspect.h"
#include "onnxgrad/onnxblock.h"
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
  // The Python objects must outlive this. `loss` is a function or None, and `optimizer`
  // one of those or an UpdateRule.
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
    if (py::hasattr(optimizer, "initial_state")) {
      const auto initial_state = [this, optimizer](Value parameter) {
        OptimizerState state;
        if (InPython([&] { state = CallInitialState(optimizer, parameter); })) return state;
        return OptimizerState{{"", parameter.builder().Fail("a Python function raised an error")}};
      };
      const auto update = [this, optimizer](TensorUpdate& tensor) {
        Value result;
        if (InPython([&] { result = CallUpdate(optimizer, tensor); })) return result;
        return tensor.parameter.builder().Fail("a Python function raised an error");
      };
      options_.update_rule = {initial_state, update};
    } else if (!optimizer.is_none()) {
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

template <typename Field>
Field ContentOf(const Field& field);
template <typename Field>
Field ContentOf(const std::optional<Field>& field);

// Options get their fields from ForEachOption, and Python the tables by which it converts
// arguments.
void BindOptions(py::module_& module) {
  py::class_<MemorySize> memory_size(module, "MemorySize");
  memory_size.def_readonly("count", &MemorySize::count).def(py::init([](const std::string& text) {
    const absl::StatusOr<MemorySize> size = ParseMemorySize(text);
    if (!size.ok()) Raise(size.status());
    return *size;
  }));
  py::class_<Options> options(module, "Options");
  options.def(py::init<>());
  py::dict choices;
  py::dict groups;
  py::dict flags;
  py::set lists;
  ForEachOption([&](auto field, const OptionInfo& info) {
    using Content = decltype(ContentOf(std::declval<Options>().*field));
    if constexpr (std::is_enum_v<Content>) {
      const py::class_<Content> opaque(module, (std::string("_") + info.keyword).c_str());
      choices[info.keyword] = py::cast(Spellings(Content()), py::return_value_policy::copy);
    } else if constexpr (requires(Content list) { list.emplace_back(); }) {
      lists.add(info.keyword);
    }
    groups[info.keyword] = info.group;
    if (info.flag != nullptr) flags[info.keyword] = info.flag;
    options.def_readwrite(info.keyword, field);
  });
  module.attr("CHOICES") = choices;
  module.attr("OPTION_GROUPS") = groups;
  module.attr("FLAGS") = flags;
  module.attr("LIST_OPTIONS") = lists;

  py::class_<ShapeOptions>(module, "ShapeOptions")
      .def(py::init<>())
      .def_readwrite("auto_merge", &ShapeOptions::auto_merge)
      .def_readwrite("guess_output_rank", &ShapeOptions::guess_output_rank)
      .def_readwrite("int_max", &ShapeOptions::int_max)
      .def_readwrite("data_directory", &ShapeOptions::data_directory);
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
  report.def_property_readonly("target", [](const Report& self) { return SpellingOf(self.target); })
      .def_readonly("opset", &Report::opset)
      .def_readonly("dry_run", &Report::dry_run)
      .def_readonly("inputs", &Report::inputs)
      .def_readonly("outputs", &Report::outputs)
      .def_readonly("loss", &Report::loss)
      .def_readonly("loss_note", &Report::loss_note)
      .def_readonly("class_axis", &Report::class_axis)
      .def_readonly("optimizer", &Report::optimizer)
      .def_readonly("trainable", &Report::trainable)
      .def_readonly("input_gradients", &Report::input_gradients)
      .def_readonly("frozen", &Report::frozen)
      .def_readonly("statistics", &Report::statistics)
      .def_readonly("constants", &Report::constants)
      .def_readonly("quantized", &Report::quantized)
      .def_readonly("step_memory", &Report::step_memory)
      .def_readonly("memory_plan", &Report::memory_plan)
      .def_readonly("head_note", &Report::head_note)
      .def_readonly("files", &Report::files)
      .def_readonly("referenced_files", &Report::referenced_files)
      .def_property_readonly("warnings", [](const Report& self) { return Reworded(self.warnings); })
      .def("__str__", [](const Report& self) { return Decode(FormatReport(self)); });
}

py::str Inspect(const std::filesystem::path& model, bool as_json) {
  const absl::StatusOr<Inspection> inspection = InspectModel(model);
  if (!inspection.ok()) Raise(inspection.status());
  return Decode(as_json ? FormatInspectionAsJson(*inspection) : FormatInspection(*inspection));
}

Report GenerateFromFile(const std::filesystem::path& model, const Options& options,
                        Leniency leniency, const Rules& rules, py::handle loss,
                        py::handle optimizer) {
  return Generation(options, rules, loss, optimizer).Run([&](const Options& complete) {
    return GenerateLeniently(model, complete, leniency);
  });
}

Report GenerateFromBytes(std::string model, const Options& options, Leniency leniency,
                         const Rules& rules, py::handle loss, py::handle optimizer,
                         const std::optional<std::filesystem::path>& origin) {
  return Generation(options, rules, loss, optimizer).Run([&](const Options& complete) {
    return GenerateLenientlyFromBytes(std::move(model), complete, leniency, origin.value_or(""));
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
  py::class_<Leniency>(module, "Leniency")
      .def(py::init<bool, bool, bool>(), py::arg("unknown_frozen"), py::arg("no_parameters"),
           py::arg("input_buffers") = false);
  module.def("inspect_model", &Inspect);
  module.def("generate_from_file", &GenerateFromFile);
  module.def("generate_from_bytes", &GenerateFromBytes);
  module.def("infer_shapes", &InferShapesOfBytes);
  module.def("write_file", [](const std::filesystem::path& path, std::string content) {
    if (const absl::Status status = WriteFile(path, std::move(content)); !status.ok())
      Raise(status);
  });
  module.def("version", &Version);
}

}  // namespace onnxgrad::python
