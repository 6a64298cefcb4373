// The module's entry point, its errors, and the plain types of onnxgrad/types.h.

#include "bindings.h"
#include "onnxgrad/messages.h"
#include "onnxgrad/types.h"

namespace onnxgrad::python {
namespace {

const char* ExceptionName(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
      return "OptionError";
    case absl::StatusCode::kNotFound:
      return "UnknownNameError";
    case absl::StatusCode::kDataLoss:
      return "InvalidFileError";
    case absl::StatusCode::kFailedPrecondition:
      return "ModelError";
    case absl::StatusCode::kUnimplemented:
      return "GradientError";
    case absl::StatusCode::kResourceExhausted:
      return "LimitError";
    case absl::StatusCode::kUnavailable:
      return "FileAccessError";
    default:
      return "Error";
  }
}

}  // namespace

py::str Decode(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "backslashreplace");
}

py::list Reworded(const std::vector<std::string>& messages) {
  const py::object spell_option = py::module_::import("onnxgrad._arguments").attr("spell_option");
  const auto spell = [&](const std::string& option) {
    return spell_option(Decode(option)).cast<std::string>();
  };
  py::list reworded;
  for (const std::string& message : messages) reworded.append(Decode(SpellOptions(message, spell)));
  return reworded;
}

void Raise(const absl::Status& status) {
  const py::object type = py::module_::import("onnxgrad.errors").attr(ExceptionName(status.code()));
  py::set_error(type, py::object(Reworded({std::string(status.message())})[0]));
  throw py::error_already_set();
}

void BindTypes(py::module_& module) {
  // Not a native enum, which could not hold the element types that have only a number.
  py::enum_<DType> dtypes(module, "DType", py::arithmetic());
  for (const DType dtype :
       {DType::kFloat16, DType::kBfloat16, DType::kFloat32, DType::kFloat64, DType::kInt8,
        DType::kInt16, DType::kInt32, DType::kInt64, DType::kUint8, DType::kUint16, DType::kUint32,
        DType::kUint64, DType::kBool, DType::kString}) {
    dtypes.value(ToString(dtype).c_str(), dtype);
  }
  dtypes.value("undefined", DType::kUndefined);
  py::implicitly_convertible<py::int_, DType>();
  module.def("IsFloat", &IsFloat);

  const auto add = [](const Dim& a, const Dim& b) { return a + b; };
  const auto multiply = [](const Dim& a, const Dim& b) { return a * b; };
  py::class_<Dim>(module, "Dim")
      .def(py::init<>())
      .def(py::init<int64_t>())
      .def_static("Symbol", [](const std::string& name) { return Dim::Symbol(name); })
      .def("is_unknown", [](const Dim& dim) { return dim.is_unknown(); })
      .def("constant", [](const Dim& dim) { return dim.constant(); })
      .def("Is", [](const Dim& dim, int64_t size) { return dim.Is(size); })
      .def("__eq__", &Same, py::is_operator())
      .def("__add__", add, py::is_operator())
      .def("__radd__", add, py::is_operator())
      .def("__mul__", multiply, py::is_operator())
      .def("__rmul__", multiply, py::is_operator())
      .def(
          "__sub__", [](const Dim& a, const Dim& b) { return a - b; }, py::is_operator())
      .def(
          "__rsub__", [](const Dim& a, const Dim& b) { return b - a; }, py::is_operator())
      .def("__repr__", [](const Dim& dim) { return Decode(dim.ToString()); });
  py::implicitly_convertible<py::int_, Dim>();
  module.def("Same", &Same);
  module.def("Differ", &Differ);

  py::class_<Type>(module, "Type")
      .def(py::init([](DType dtype, std::optional<Shape> shape) {
             return Type{.dtype = dtype, .shape = std::move(shape)};
           }),
           py::arg("dtype"), py::arg("shape") = py::none())
      .def_readonly("dtype", &Type::dtype)
      .def_readonly("shape", &Type::shape)
      .def_readonly("is_sequence", &Type::is_sequence)
      .def_readonly("is_optional", &Type::is_optional)
      .def("__repr__", [](const Type& type) { return Decode(ToString(type)); });
}

}  // namespace onnxgrad::python

PYBIND11_MODULE(_core, module) {
  onnxgrad::python::BindTypes(module);
  onnxgrad::python::BindBuilder(module);
  onnxgrad::python::BindGeneration(module);
  onnxgrad::python::BindCheckpoint(module);
  onnxgrad::python::BindManifest(module);
  onnxgrad::python::BindTrainedModels(module);
  onnxgrad::python::BindTrainer(module);
}
