// Binds onnxgrad/blocks.h, under its C++ names. The fields of an options struct become keywords.

#include "blocks.h"

#include <pybind11/stl/filesystem.h>

#include <exception>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "handles.h"

namespace onnxgrad::python {
namespace {

using namespace py::literals;  // NOLINT(google-build-using-namespace)
using Held = Scoped<Forward*>;

Reduction ToReduction(const std::string& name) {
  if (name == "none") return Reduction::kNone;
  const auto found = ReductionNames().find(name);
  if (found != ReductionNames().end()) return found->second;
  Raise(
      absl::InvalidArgumentError("reduction must be 'mean', 'sum' or 'none', not '" + name + "'"));
}

// From None, a Value, or whatever numpy makes an array of, which becomes a constant.
Value ToWeights(py::handle weights, Value prediction) {
  if (weights.is_none()) return {};
  if (py::isinstance<Scoped<Value>>(weights)) return weights.cast<Value>();
  const py::object array = py::module_::import("numpy").attr("asarray")(weights, "float64");
  return prediction.builder().Constant(
      array.attr("ravel")().attr("tolist")().cast<std::vector<double>>(),
      array.attr("shape").cast<Ints>(),
      prediction.dtype() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32);
}

Value ToResult(py::handle result, const std::string& what = "a loss function must return") {
  if (py::isinstance<Scoped<Value>>(result)) return result.cast<Value>();
  throw py::type_error(what + " a Value, not " + std::string(py::repr(result)));
}

OptimizerState ToState(py::handle state) {
  if (!py::isinstance<py::dict>(state))
    throw py::type_error("an optimizer's state must be a dict, not " +
                         std::string(py::repr(state)));
  OptimizerState converted;
  for (const auto& [name, value] : state.cast<py::dict>())
    converted[py::str(name)] = ToResult(value, "each entry of an optimizer's state must be");
  return converted;
}

void BindForward(py::module_& module) {
  py::class_<Held>(module, "Forward")
      .def("builder", [](const Held& self) { return Scoped(self.get()->builder()); })
      .def("outputs", [](const Held& self) { return self.get()->outputs(); })
      .def(
          "output", [](const Held& self, size_t index) { return self.get()->output(index); },
          "index"_a = 0)
      .def(
          "tensor",
          [](const Held& self, const std::string& name) { return self.get()->tensor(name); },
          "name"_a)
      .def(
          "Input",
          [](const Held& self, const std::string& name, const Type& type) {
            return self.get()->Input(name, type);
          },
          "name"_a, "type"_a)
      .def(
          "InputLike",
          [](const Held& self, const std::string& name, Value like) {
            return self.get()->InputLike(name, like);
          },
          "name"_a, "like"_a)
      .def(
          "LabelsFor",
          [](const Held& self, const std::string& name, Value scores, int64_t class_axis) {
            return self.get()->LabelsFor(name, scores, class_axis);
          },
          "name"_a, "scores"_a, "class_axis"_a = -1)
      .def(
          "Output",
          [](const Held& self, const std::string& name, Value value) {
            self.get()->Output(name, value);
          },
          "name"_a, "value"_a)
      .def(
          "Parameter",
          [](const Held& self, const std::string& name, const Ints& dims, double mean, double bound,
             double deviation, std::optional<int64_t> seed) {
            return self.get()->Parameter(name, dims, {mean, bound, deviation, seed});
          },
          "name"_a, "dims"_a, py::kw_only(), "mean"_a = 0.0, "bound"_a = 0.0, "deviation"_a = 0.0,
          "seed"_a = py::none());
}

void BindLosses(py::module_& module) {
  const CrossEntropyOptions defaults;
  for (const auto& [name, loss] : {std::pair("CrossEntropyLoss", &CrossEntropyLoss),
                                   std::pair("CausalLmLoss", &CausalLmLoss)}) {
    module.def(
        name,
        [loss = loss](Value scores, Value labels, int64_t class_axis,
                      const std::optional<Ints>& ignored_labels, py::handle class_weights,
                      double label_smoothing, const std::string& reduction) {
          return loss(scores, labels,
                      {class_axis, ignored_labels.value_or(CrossEntropyOptions().ignored_labels),
                       ToWeights(class_weights, scores), label_smoothing, ToReduction(reduction)});
        },
        "scores"_a, "labels"_a, py::kw_only(), "class_axis"_a = defaults.class_axis,
        "ignored_labels"_a = py::none(), "class_weights"_a = py::none(),
        "label_smoothing"_a = defaults.label_smoothing, "reduction"_a = "mean");
  }
  for (const auto& [name, loss] : {std::pair("MseLoss", &MseLoss), std::pair("L1Loss", &L1Loss)}) {
    module.def(
        name,
        [loss = loss](Value prediction, Value target, const std::string& reduction) {
          return loss(prediction, target, ToReduction(reduction));
        },
        "prediction"_a, "target"_a, py::kw_only(), "reduction"_a = "mean");
  }
  module.def(
      "BceWithLogitsLoss",
      [](Value logits, Value target, const std::string& reduction, py::handle weight,
         py::handle pos_weight) {
        return BceWithLogitsLoss(logits, target, ToReduction(reduction),
                                 {ToWeights(weight, logits), ToWeights(pos_weight, logits)});
      },
      "logits"_a, "target"_a, py::kw_only(), "reduction"_a = "mean", "weight"_a = py::none(),
      "pos_weight"_a = py::none());
  module.def("find_class_axis", [](std::string model, const std::string& scores,
                                   const std::filesystem::path& data_directory) {
    const auto axis = FindClassAxis(std::move(model), scores, data_directory);
    if (!axis.ok()) Raise(axis.status());
    return *axis;
  });
}

void BindOptimizers(py::module_& module) {
  module.def("AdamWOptimizer", [](Value rate, Value step, Value parameters, Value gradients,
                                  Value first, Value second, std::pair<double, double> betas,
                                  double eps, double weight_decay, bool bias_correction) {
    return AdamWOptimizer(rate, step, parameters, gradients, first, second,
                          {betas, eps, weight_decay, bias_correction});
  });
  module.def("SgdOptimizer", &SgdOptimizer).def("ClipGradNorm", &ClipGradNorm);
  module.def("OrtOptimizerInputs", &OrtOptimizerInputs);
  module.def("SequenceType", [](DType dtype) { return Type{.dtype = dtype, .is_sequence = true}; });
}

// The body runs with the GIL, and its exception must not pass through the library.
py::bytes BuildModelInPython(const std::vector<std::pair<std::string, Type>>& inputs,
                             py::handle body, int opset) {
  if (inputs.empty()) throw py::value_error("a block needs an input");
  std::exception_ptr exception;
  const auto call = [&](const Values& values) {
    try {
      const RuleCall scope(values[0].builder());
      return ToResult(body(*py::cast(values)));
    } catch (const std::exception&) {
      exception = std::current_exception();
      return Value();
    }
  };
  const absl::StatusOr<std::string> model = BuildModel(inputs, call, opset);
  if (exception) std::rethrow_exception(exception);
  if (!model.ok()) Raise(model.status());
  return *model;
}

}  // namespace

void BindBlocks(py::module_& module) {
  BindForward(module);
  BindLosses(module);
  BindOptimizers(module);
  module.def("build_model", &BuildModelInPython);
}

Value CallLoss(py::handle loss, Forward& model) {
  const RuleCall call(model.builder());
  return ToResult(loss(Scoped(&model)));
}

OptimizerState CallInitialState(py::handle rule, Value parameter) {
  const RuleCall call(parameter.builder());
  return ToState(rule.attr("initial_state")(parameter));
}

Value CallUpdate(py::handle rule, TensorUpdate& tensor) {
  const RuleCall call(tensor.parameter.builder());
  const py::object given =
      py::module_::import("onnxgrad")
          .attr("TensorUpdate")(tensor.parameter, tensor.gradient, tensor.learning_rate,
                                tensor.step, tensor.state);
  const Value result = ToResult(rule.attr("update")(given), "an optimizer's update must return");
  tensor.state = ToState(given.attr("state"));
  return result;
}

}  // namespace onnxgrad::python
