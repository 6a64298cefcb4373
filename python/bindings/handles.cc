#include "handles.h"

#include <algorithm>
#include <atomic>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

namespace onnxgrad::python {
namespace {

std::atomic<uint64_t> last_call_id = 0;
thread_local const RuleCall* current_call = nullptr;

// The abstract number types take in numpy's scalars too.
bool IsInteger(py::handle object) {
  return py::isinstance(object, py::module_::import("numbers").attr("Integral"));
}
bool IsReal(py::handle object) {
  return py::isinstance(object, py::module_::import("numbers").attr("Real"));
}
bool IsText(py::handle object) {
  return py::isinstance<py::str>(object) || py::isinstance<py::bytes>(object);
}
bool IsListOf(bool (*is_element)(py::handle), py::handle object) {
  return (py::isinstance<py::list>(object) || py::isinstance<py::tuple>(object)) &&
         std::all_of(object.begin(), object.end(), is_element);
}

Attribute ToAttribute(const std::string& name, py::handle object) {
  if (py::isinstance<Scoped<Attribute>>(object)) return object.cast<Scoped<Attribute>>().get();
  if (py::isinstance<DType>(object)) return object.cast<DType>();
  if (IsInteger(object)) return object.cast<int64_t>();
  if (IsReal(object)) return object.cast<double>();
  if (IsText(object)) return object.cast<std::string>();
  if (IsListOf(IsInteger, object)) return object.cast<Ints>();
  if (IsListOf(IsReal, object)) return object.cast<std::vector<float>>();
  if (IsListOf(IsText, object)) return object.cast<std::vector<std::string>>();
  throw py::type_error("the attribute '" + name + "' must be a number, a string or a list of " +
                       "those, not " + std::string(py::repr(object)));
}

py::object FromAttribute(const Attribute& attribute) {
  const auto convert = [&attribute]<typename Content>(const Content& content) -> py::object {
    if constexpr (std::is_arithmetic_v<Content> || requires { content.size(); }) {
      return py::cast(content);
    } else {
      return py::cast(Scoped<Attribute>(attribute));
    }
  };
  return std::visit(convert, attribute.content);
}

}  // namespace

RuleCall::RuleCall(Builder builder)
    : id_(++last_call_id), builder_(builder), outer_(std::exchange(current_call, this)) {}

RuleCall::~RuleCall() { current_call = outer_; }

const RuleCall& RuleCall::Current() {
  if (current_call != nullptr) return *current_call;
  Raise(
      absl::UnimplementedError("the builder works only inside a gradient rule or a loss function, "
                               "on the thread that runs it"));
}

void RuleCall::Require(uint64_t id) {
  if (current_call != nullptr && current_call->id_ == id) return;
  Raise(absl::UnimplementedError(
      "this handle belongs to another call of a gradient rule or a loss function, or to another "
      "thread. Build each value anew from what the function is given."));
}

bool IsOperand(py::handle object) {
  return py::isinstance<Scoped<Value>>(object) || IsReal(object) || IsListOf(IsInteger, object);
}

Operand ToOperand(py::handle object) {
  if (py::isinstance<Scoped<Value>>(object)) return object.cast<Value>();
  if (IsInteger(object)) return object.cast<int64_t>();
  if (IsReal(object)) return object.cast<double>();
  if (IsListOf(IsInteger, object)) return object.cast<Ints>();
  throw py::type_error("an operand must be a Value, a number or a list of integers, not " +
                       std::string(py::repr(object)));
}

Operands ToOperands(const std::vector<py::object>& objects) {
  Operands operands;
  for (const py::object& object : objects) operands.push_back(ToOperand(object));
  return operands;
}

Attributes ToAttributes(const py::dict& attributes) {
  Attributes converted;
  for (const auto& [key, object] : attributes) {
    const std::string name = py::str(key);
    converted.emplace(name, ToAttribute(name, object));
  }
  return converted;
}

py::dict FromAttributes(const Attributes& attributes) {
  py::dict converted;
  for (const auto& [name, attribute] : attributes) {
    converted[Decode(name)] = FromAttribute(attribute);
  }
  return converted;
}

}  // namespace onnxgrad::python
