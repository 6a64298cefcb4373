// What Python holds in place of the builder's handles, which point into a running generation.

#ifndef ONNXGRAD_PYTHON_BINDINGS_HANDLES_H_
#define ONNXGRAD_PYTHON_BINDINGS_HANDLES_H_

#include <cstdint>
#include <utility>

#include "bindings.h"
#include "onnxgrad/builder.h"

namespace onnxgrad::python {

// Marks the time in which this thread runs a Python rule.
class RuleCall {
 public:
  explicit RuleCall(Builder builder);
  RuleCall(const RuleCall&) = delete;
  ~RuleCall();

  // Throws outside a rule.
  static const RuleCall& Current();

  // Throws unless the call with that id is the current one.
  static void Require(uint64_t id);

  uint64_t id() const { return id_; }
  Builder builder() const { return builder_; }

 private:
  uint64_t id_;
  Builder builder_;
  const RuleCall* outer_;  // A rule may itself generate artifacts.
};

// A handle that is usable only during the rule call that made it, and throws at any other time.
template <typename Handle>
class Scoped {
 public:
  explicit Scoped(Handle handle) : handle_(std::move(handle)), call_(RuleCall::Current().id()) {}

  const Handle& get() const {
    RuleCall::Require(call_);
    return handle_;
  }

 private:
  Handle handle_;
  uint64_t call_;
};

bool IsOperand(py::handle object);

// From a Value, a number or a list of integers.
Operand ToOperand(py::handle object);
Operands ToOperands(const std::vector<py::object>& objects);

// Attributes without a plain Python form, such as tensors and graphs, travel as opaque handles.
Attributes ToAttributes(const py::dict& attributes);
py::dict FromAttributes(const Attributes& attributes);

}  // namespace onnxgrad::python

namespace pybind11::detail {

// Lets the builder's functions be bound as they are. An empty Value becomes None; None is refused
// as an argument, since only an operator's optional inputs may be empty.
template <>
struct type_caster<onnxgrad::Value> {
  using Scoped = onnxgrad::python::Scoped<onnxgrad::Value>;
  PYBIND11_TYPE_CASTER(onnxgrad::Value, const_name("Value"));

  bool load(handle source, bool /*convert*/) {
    if (!isinstance<Scoped>(source)) return false;
    value = source.cast<const Scoped&>().get();
    return true;
  }

  static handle cast(onnxgrad::Value source, return_value_policy /*policy*/, handle /*parent*/) {
    if (!source) return none().release();
    return pybind11::cast(Scoped(source)).release();
  }
};

}  // namespace pybind11::detail

#endif  // ONNXGRAD_PYTHON_BINDINGS_HANDLES_H_
