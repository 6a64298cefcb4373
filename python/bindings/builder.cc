// Binds onnxgrad/builder.h and the Backward of onnxgrad/gradients.h, under their C++ names.

#include "onnxgrad/builder.h"

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"
#include "handles.h"

namespace onnxgrad::python {
namespace {

using namespace py::literals;  // NOLINT(google-build-using-namespace)
using Objects = std::vector<py::object>;
using Binary = Value (*)(const Operand&, const Operand&);

// Far above any operator's; a mistaken count must not exhaust the memory.
constexpr size_t kMaxOutputs = 1 << 16;

// Turns a method of a handle into one of its scoped wrapper. Results are copied, so that none
// refers to the generation's memory.
template <typename Held, typename Result, typename Class, typename... Arguments>
auto Checked(Result (Class::*method)(Arguments...) const) {
  return [method](const Scoped<Held>& self, Arguments... arguments) -> std::decay_t<Result> {
    return std::invoke(method, self.get(), std::forward<Arguments>(arguments)...);
  };
}

Operands ToInputs(const Objects& inputs) {
  Operands operands;
  for (const py::object& input : inputs) {
    operands.push_back(input.is_none() ? Operand(Value()) : ToOperand(input));
  }
  return operands;
}

Values AddOp(Builder builder, const std::string& op_type, const Objects& inputs,
             const py::dict& attributes, size_t output_count) {
  if (output_count == 0 || output_count > kMaxOutputs) {
    throw py::value_error("output_count must be from 1 to " + std::to_string(kMaxOutputs));
  }
  return builder.Op(op_type, ToInputs(inputs), ToAttributes(attributes), output_count);
}

void BindValue(py::module_& module) {
  py::class_<Scoped<Value>> value(module, "Value");
  value.def("type", Checked<Value>(&Value::type))
      .def("dtype", Checked<Value>(&Value::dtype))
      .def("has_rank", Checked<Value>(&Value::has_rank))
      .def("shape", Checked<Value>(&Value::shape))
      .def("rank", Checked<Value>(&Value::rank))
      .def("axis", Checked<Value>(&Value::axis))
      .def("dim", Checked<Value>(&Value::dim))
      .def("constant_ints", Checked<Value>(&Value::constant_ints))
      .def("constant_scalar", Checked<Value>(&Value::constant_scalar))
      .def("builder", [](Value x) { return Scoped(x.builder()); })
      .def("__neg__", [](Value x) { return -x; })
      .def("__abs__", &Abs)
      .def("__invert__", &Not)
      .def(
          "__and__", [](Value a, Value b) { return a & b; }, py::is_operator())
      .def(
          "__or__", [](Value a, Value b) { return a | b; }, py::is_operator())
      .def("__matmul__", &MatMul, py::is_operator())
      .def("__pow__", [](Value base, py::handle power) { return Pow(base, ToOperand(power)); })
      .def("__bool__", [](Value) -> bool {
        throw py::type_error(
            "a Value has no truth value until the model runs. Choose with ops.Where, and test "
            "for an omitted input with `is None`.");
      });
  value.attr("__array_ufunc__") = py::none();  // Makes numpy's scalars defer to our operators.

  const auto bind = [&value](const std::string& name, Binary apply, bool reflected) {
    value.def(name.c_str(), [apply, reflected](Value self, py::handle other) {
      if (!IsOperand(other)) return py::reinterpret_borrow<py::object>(Py_NotImplemented);
      return py::cast(reflected ? apply(ToOperand(other), self) : apply(self, ToOperand(other)));
    });
  };
  using Table = std::vector<std::pair<std::string, Binary>>;
  for (const auto& [name, apply] :
       Table{{"add", operator+}, {"sub", operator-}, {"mul", operator*}, {"truediv", operator/}}) {
    bind("__" + name + "__", apply, /*reflected=*/false);
    bind("__r" + name + "__", apply, /*reflected=*/true);
  }
  // Python's own == would give a constant, and `dy * (x == 0)` a silently wrong gradient.
  const Binary not_equal = [](const Operand& a, const Operand& b) { return Not(Equal(a, b)); };
  for (const auto& [name, apply] : Table{{"lt", operator<},
                                         {"le", operator<=},
                                         {"gt", operator>},
                                         {"ge", operator>=},
                                         {"eq", Equal},
                                         {"ne", not_equal}}) {
    bind("__" + name + "__", apply, /*reflected=*/false);
  }
}

void BindGraphBuilder(py::module_& module) {
  const py::class_<Scoped<Attribute>> opaque(module, "OpaqueAttribute");
  py::class_<Scoped<Builder>>(module, "Builder")
      .def("Scalar", Checked<Builder>(&Builder::Scalar), "number"_a, "dtype"_a)
      .def("Index", Checked<Builder>(&Builder::Index), "number"_a)
      .def("List", Checked<Builder>(&Builder::List), "numbers"_a)
      .def("Constant", Checked<Builder>(&Builder::Constant), "elements"_a, "dims"_a, "dtype"_a)
      .def("Fail", Checked<Builder>(&Builder::Fail), "message"_a)
      .def(
          "Op",
          [](const Scoped<Builder>& self, const std::string& op_type, const Objects& inputs,
             const py::dict& attributes, size_t output_count) {
            return AddOp(self.get(), op_type, inputs, attributes, output_count);
          },
          "op_type"_a, "inputs"_a, "attributes"_a = py::dict(), "output_count"_a = 1)
      .def(
          "CustomOp",
          [](const Scoped<Builder>& self, const std::string& domain, const std::string& op_type,
             const Objects& inputs, const py::dict& attributes, const std::vector<Type>& types) {
            return self.get().CustomOp(domain, op_type, ToInputs(inputs), ToAttributes(attributes),
                                       types);
          },
          "domain"_a, "op_type"_a, "inputs"_a, "attributes"_a, "output_types"_a);
}

void BindBackward(py::module_& module) {
  using Held = Backward*;
  py::class_<Scoped<Held>>(module, "Backward")
      .def("op_type", Checked<Held>(&Backward::op_type))
      .def("builder", [](const Scoped<Held>& self) { return Scoped(self.get()->builder()); })
      .def("x", Checked<Held>(&Backward::x), "index"_a = 0)
      .def("y", Checked<Held>(&Backward::y), "index"_a = 0)
      .def("dy", Checked<Held>(&Backward::dy), "index"_a = 0)
      .def("has_dy", Checked<Held>(&Backward::has_dy), "index"_a)
      .def("needs", Checked<Held>(&Backward::needs), "index"_a)
      .def("inputs", Checked<Held>(&Backward::inputs))
      .def("outputs", Checked<Held>(&Backward::outputs))
      .def("attributes",
           [](const Scoped<Held>& self) { return FromAttributes(self.get()->attributes()); })
      .def("has", Checked<Held>(&Backward::has), "name"_a)
      .def("Int", Checked<Held>(&Backward::Int), "name"_a, "otherwise"_a = 0)
      .def("Float", Checked<Held>(&Backward::Float), "name"_a, "otherwise"_a = 0.0)
      .def("String", Checked<Held>(&Backward::String), "name"_a, "otherwise"_a = "")
      .def("IntList", Checked<Held>(&Backward::IntList), "name"_a, "otherwise"_a = Ints())
      .def("FloatList", Checked<Held>(&Backward::FloatList), "name"_a)
      .def("StringList", Checked<Held>(&Backward::StringList), "name"_a);
}

void BindElementwise(py::module_& module) {
  for (const auto& [name, apply] :
       std::vector<std::pair<const char*, Binary>>{{"Equal", Equal}, {"Min", Min}, {"Max", Max}}) {
    module.def(name, [apply = apply](py::handle a, py::handle b) {
      if (!py::isinstance<Scoped<Value>>(a) && !py::isinstance<Scoped<Value>>(b)) {
        throw py::type_error("at least one operand must be a Value");
      }
      return apply(ToOperand(a), ToOperand(b));
    });
  }
  module.def("Where", [](Value condition, py::handle if_true, py::handle if_false) {
    return Where(condition, ToOperand(if_true), ToOperand(if_false));
  });
  module.def("Pow", [](Value base, py::handle exponent) { return Pow(base, ToOperand(exponent)); });
  module.def("Not", &Not).def("Abs", &Abs).def("Exp", &Exp).def("Log", &Log).def("Sign", &Sign);
  module.def("Sigmoid", &Sigmoid).def("Sqrt", &Sqrt).def("Tanh", &Tanh);
  module.def("Cast", &Cast, "x"_a, "dtype"_a);
}

void BindStructural(py::module_& module) {
  module.def(
      "Op",
      [](const std::string& op_type, const Objects& inputs, const py::dict& attributes) {
        return AddOp(RuleCall::Current().builder(), op_type, inputs, attributes, 1).at(0);
      },
      "op_type"_a, "inputs"_a, "attributes"_a = py::dict());
  module.def("MatMul", &MatMul).def("SumAll", &SumAll).def("MeanAll", &MeanAll);
  module.def("ReduceSum", &ReduceSum, "x"_a, "axes"_a, "keep_dims"_a = true);
  module.def("ReduceMean", &ReduceMean, "x"_a, "axes"_a, "keep_dims"_a = true);
  module.def("ShapeOf", py::overload_cast<Value>(&ShapeOf), "x"_a);
  module.def("ShapeOf", py::overload_cast<Value, int64_t, int64_t>(&ShapeOf), "x"_a, "first_axis"_a,
             "end_axis"_a);
  module.def("SizeOf", &SizeOf, "x"_a, "axis"_a);
  module.def(
      "Reshape", [](Value x, const Objects& shape) { return Reshape(x, ToOperands(shape)); }, "x"_a,
      "shape"_a);
  module.def(
      "Expand", [](Value x, const Objects& shape) { return Expand(x, ToOperands(shape)); }, "x"_a,
      "shape"_a);
  module.def("Transpose", &Transpose, "x"_a, "permutation"_a);
  module.def("Unsqueeze", &Unsqueeze, "x"_a, "axes"_a);
  module.def("Squeeze", &Squeeze, "x"_a, "axes"_a);
  module.def(
      "Concat",
      [](const Values& parts, int64_t axis) {
        if (parts.empty()) throw py::value_error("Concat needs at least one part");
        return Concat(parts, axis);
      },
      "parts"_a, "axis"_a);
  module.def(
      "Slice",
      [](Value x, int64_t axis, py::handle start, py::handle end, int64_t step) {
        return Slice(x, axis, ToOperand(start), ToOperand(end), step);
      },
      "x"_a, "axis"_a, "start"_a, "end"_a, "step"_a = 1);
  module.def("Gather", &Gather, "x"_a, "indices"_a, "axis"_a = 0);
  module.def("FullLike", &FullLike, "like"_a, "number"_a);
  module.def("ZerosLike", &ZerosLike, "like"_a);
  module.def("ReshapeLike", &ReshapeLike, "x"_a, "like"_a);
  module.def("SumLike", &SumLike, "x"_a, "like"_a);
}

}  // namespace

void BindBuilder(py::module_& module) {
  BindValue(module);
  BindGraphBuilder(module);
  BindBackward(module);
  BindElementwise(module);
  BindStructural(module);
}

Grads CallRule(py::handle rule, Backward& node) {
  const RuleCall call(node.builder());
  const py::object result = rule(Scoped(&node));
  const auto to_gradient = [&node](py::handle item) {
    if (py::isinstance<Scoped<Value>>(item)) return item.cast<Value>();
    Raise(absl::UnimplementedError(
        "the gradient rule for " + node.op_type() + " gave " + std::string(py::repr(item)) +
        ". It must return a Value, or a list with a Value or None for each input."));
  };
  if (!py::isinstance<py::sequence>(result)) return {to_gradient(result)};
  Grads grads;
  for (const py::handle item : result)
    grads.push_back(item.is_none() ? Value() : to_gradient(item));
  return grads;
}

}  // namespace onnxgrad::python
