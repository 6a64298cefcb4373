// Binds onnxgrad/manifest.h and onnxgrad/roles.h. Roles and targets cross over as their spellings.

#include "onnxgrad/manifest.h"

#include <pybind11/stl/filesystem.h>

#include "bindings.h"
#include "onnxgrad/runtime.h"

namespace onnxgrad::python {
namespace {

using Ports = std::vector<std::pair<std::string, Type>>;

Manifest Read(const std::filesystem::path& path) {
  absl::StatusOr<Manifest> manifest = ReadManifest(path);
  if (!manifest.ok()) Raise(manifest.status());
  return *std::move(manifest);
}

Signature WithRoles(const std::string& recorded, const std::set<std::string>& stored,
                    const Ports& inputs, const Ports& outputs) {
  Signature signature;
  for (const auto& [name, type] : inputs) signature.inputs.push_back({name, type});
  for (const auto& [name, type] : outputs) signature.outputs.push_back({name, type});
  if (const absl::Status status = AssignRoles(recorded, stored, signature); !status.ok())
    Raise(status);
  return signature;
}

}  // namespace

void BindManifest(py::module_& module) {
  py::class_<PortInfo>(module, "PortInfo")
      .def_readonly("name", &PortInfo::name)
      .def_readonly("type", &PortInfo::type)
      .def_property_readonly("role", [](const PortInfo& port) { return ToString(port.role); })
      .def_readonly("of", &PortInfo::of)
      .def_readonly("state", &PortInfo::state)
      .def("__repr__", [](const PortInfo& port) {
        return Decode(port.name + ": " + ToString(port.type) + ", " + ToString(port.role));
      });
  py::class_<Signature>(module, "Signature")
      .def_readonly("inputs", &Signature::inputs)
      .def_readonly("outputs", &Signature::outputs);

  py::class_<AdapterInfo>(module, "AdapterInfo")
      .def_readonly("kind", &AdapterInfo::kind)
      .def_readonly("weight", &AdapterInfo::weight)
      .def_readonly("module", &AdapterInfo::module)
      .def_readonly("a", &AdapterInfo::a)
      .def_readonly("b", &AdapterInfo::b)
      .def_readonly("first_output", &AdapterInfo::first_output)
      .def_readonly("end_output", &AdapterInfo::end_output)
      .def_readonly("output_size", &AdapterInfo::output_size)
      .def_readonly("rows_are_outputs", &AdapterInfo::rows_are_outputs)
      .def_readonly("fan_in_fan_out", &AdapterInfo::fan_in_fan_out);

  py::class_<Manifest> manifest(module, "Manifest");
  py::class_<Manifest::ModelInfo, Signature>(manifest, "ModelInfo")
      .def_readonly("file", &Manifest::ModelInfo::file)
      .def_readonly("ir_version", &Manifest::ModelInfo::ir_version);
  py::class_<Manifest::Original>(manifest, "Original")
      .def_readonly("path", &Manifest::Original::path)
      .def_readonly("fingerprint", &Manifest::Original::fingerprint);
  manifest
      .def_property_readonly("target", [](const Manifest& self) { return SpellingOf(self.target); })
      .def_readonly("generator", &Manifest::generator)
      .def_readonly("opset", &Manifest::opset)
      .def_readonly("loss", &Manifest::loss)
      .def_readonly("optimizer", &Manifest::optimizer)
      .def_readonly("lora", &Manifest::lora)
      .def_readonly("head", &Manifest::head)
      .def_readonly("recompute", &Manifest::recompute)
      .def_readonly("free_batch", &Manifest::free_batch)
      .def_readonly("no_decay", &Manifest::no_decay)
      .def_readonly("lr_scale", &Manifest::lr_scale)
      .def_readonly("adapters", &Manifest::adapters)
      .def_readonly("stop_gradient", &Manifest::stop_gradient)
      .def_readonly("checkpoint", &Manifest::checkpoint)
      .def_readonly("trainable", &Manifest::trainable)
      .def_readonly("frozen", &Manifest::frozen)
      .def_readonly("statistics", &Manifest::statistics)
      .def_readonly("constants", &Manifest::constants)
      .def_readonly("models", &Manifest::models)
      .def_readonly("forward_outputs", &Manifest::forward_outputs)
      .def_readonly("original", &Manifest::original)
      .def_readonly("files", &Manifest::files)
      .def_readonly("referenced_files", &Manifest::referenced_files);

  module.def("read_manifest", &Read);
  module.def("assign_roles", &WithRoles);
  module.attr("SESSION_SWITCHES") =
      std::vector<std::string>(kSessionSwitches.begin(), kSessionSwitches.end());
  module.attr("ROLES_KEY") = std::string(kRolesKey);
}

}  // namespace onnxgrad::python
