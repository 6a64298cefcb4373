// The parts of the module onnxgrad._core, and how each of them raises errors.

#ifndef ONNXGRAD_PYTHON_BINDINGS_BINDINGS_H_
#define ONNXGRAD_PYTHON_BINDINGS_BINDINGS_H_

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "onnxgrad/gradients.h"

namespace onnxgrad::python {

namespace py = pybind11;

void BindTypes(py::module_& module);
void BindBuilder(py::module_& module);
void BindGeneration(py::module_& module);
void BindCheckpoint(py::module_& module);
void BindManifest(py::module_& module);
void BindTrainedModels(py::module_& module);
void BindTrainer(py::module_& module);

// Calls a rule written in Python, and throws what it raises. Needs the GIL.
Grads CallRule(py::handle rule, Backward& node);

// Text from a model, which need not be valid UTF-8.
py::str Decode(const std::string& text);

// The library's messages, with keywords in place of the flags that they name.
py::list Reworded(const std::vector<std::string>& messages);

// Throws the exception of onnxgrad.errors that goes with the status code.
[[noreturn]] void Raise(const absl::Status& status);

}  // namespace onnxgrad::python

#endif  // ONNXGRAD_PYTHON_BINDINGS_BINDINGS_H_
