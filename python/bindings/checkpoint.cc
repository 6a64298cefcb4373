// Binds onnxgrad/checkpoint.h. Tensors cross over as buffers, without a copy.

#include "onnxgrad/checkpoint.h"

#include <pybind11/stl/filesystem.h>

#include <memory>
#include <utility>

#include "bindings.h"
#include "interruptible.h"
#include "onnxgrad/runtime.h"

namespace onnxgrad::python {
namespace {

TensorData BorrowBuffer(DType dtype, Ints dims, const py::buffer& buffer) {
  const std::shared_ptr<const py::buffer_info> view(new py::buffer_info(buffer.request()),
                                                    [](const py::buffer_info* released) {
                                                      const py::gil_scoped_acquire acquire;
                                                      delete released;
                                                    });
  if (PyBuffer_IsContiguous(view->view(), 'C') == 0) {
    throw py::value_error("a tensor's buffer must be contiguous");
  }
  const std::string_view bytes(static_cast<const char*>(view->ptr), view->view()->len);
  return {dtype, std::move(dims), bytes, view};
}

CheckpointState Load(const std::filesystem::path& path) {
  absl::StatusOr<CheckpointState> state;
  RunInterruptibly([&](const OnProgress& on_progress) {
    state = LoadCheckpoint(path, {.on_progress = on_progress});
    return state.status();
  });
  return *std::move(state);
}

void Save(const CheckpointState& state, const std::filesystem::path& path,
          std::optional<uint64_t> inline_limit) {
  RunInterruptibly([&](const OnProgress& on_progress) {
    return SaveCheckpoint(state, path, {inline_limit, on_progress});
  });
}

}  // namespace

void BindCheckpoint(py::module_& module) {
  py::enum_<CheckpointFormat>(module, "CheckpointFormat")
      .value("ort", CheckpointFormat::kOrt)
      .value("safetensors", CheckpointFormat::kSafetensors);

  py::class_<TensorData>(module, "TensorData", py::buffer_protocol())
      .def(py::init(&BorrowBuffer))
      .def_readonly("dtype", &TensorData::dtype)
      .def_readonly("dims", &TensorData::dims)
      .def_buffer([](const TensorData& data) {
        return py::buffer_info(reinterpret_cast<const uint8_t*>(data.bytes.data()),
                               std::ssize(data.bytes));
      });

  py::class_<CheckpointParameter>(module, "CheckpointParameter")
      .def(py::init<std::string, TensorData, bool, std::vector<TensorData>,
                    std::vector<std::string>>(),
           py::arg("name"), py::arg("data"), py::arg("trainable"),
           py::arg("optimizer_state") = py::list(), py::arg("state_names") = py::list())
      .def_readonly("name", &CheckpointParameter::name)
      .def_readonly("data", &CheckpointParameter::data)
      .def_readonly("trainable", &CheckpointParameter::trainable)
      .def_readonly("optimizer_state", &CheckpointParameter::optimizer_state)
      .def_readonly("state_names", &CheckpointParameter::state_names);

  py::class_<OptimizerProgress>(module, "OptimizerProgress")
      .def(py::init<int64_t, float>())
      .def_readonly("step", &OptimizerProgress::step)
      .def_readonly("learning_rate", &OptimizerProgress::learning_rate);

  py::class_<CheckpointState>(module, "CheckpointState")
      .def(py::init<>())
      .def_readwrite("format", &CheckpointState::format)
      .def_readwrite("nominal", &CheckpointState::nominal)
      // By value, so that each tensor lives exactly as long as something refers to it.
      .def_property(
          "parameters", [](const CheckpointState& state) { return state.parameters; },
          [](CheckpointState& state, std::vector<CheckpointParameter> parameters) {
            state.parameters = std::move(parameters);
          })
      .def_readwrite("optimizer", &CheckpointState::optimizer)
      .def_readwrite("properties", &CheckpointState::properties)
      .def_readwrite("origin", &CheckpointState::origin);

  module.attr("SET_KEY") = std::string(kSetKey);
  module.attr("ORIGIN_KEY") = std::string(kOriginKey);
  module.def("load_checkpoint", &Load);
  module.def("serialize_checkpoint", [](const CheckpointState& state) {
    const absl::StatusOr<std::string> content = SerializeCheckpoint(state);
    if (!content.ok()) Raise(content.status());
    return py::bytes(*content);
  });
  module.def("save_checkpoint", &Save, py::arg("state"), py::arg("path"),
             py::arg("inline_limit") = py::none());
}

}  // namespace onnxgrad::python
