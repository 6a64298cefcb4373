#include "onnxgrad/builder.h"

#include <utility>

#include "base/dtype.h"
#include "blocks/nodes.h"
#include "ir/schema.h"

namespace onnxgrad {
namespace {

// The value whose element type the numbers among `operands` take.
Value Peer(const Operands& operands) {
  Value peer;
  for (const Operand& operand : operands) {
    const Value* value = std::get_if<Value>(&operand.content);
    if (value != nullptr && *value && (!peer || peer.dtype() == DType::kBool)) peer = *value;
  }
  return peer;
}

Value Resolve(const Builder& builder, const Operand& operand, Value peer) {
  if (const auto* value = std::get_if<Value>(&operand.content)) return *value;
  if (const auto* list = std::get_if<Ints>(&operand.content)) return builder.List(*list);
  if (AnyPoisoned({peer})) return peer;
  const auto* integer = std::get_if<int64_t>(&operand.content);
  if (integer != nullptr && (!peer || peer.dtype() == DType::kInt64))
    return builder.Index(*integer);
  if (peer && !IsTyped(peer.type())) {
    return builder.Fail(Text("the type of ", Describe(peer),
                             " is unknown. Add a value_info for the outputs of operators that "
                             "onnxgrad does not know."));
  }
  const double number =
      integer != nullptr ? static_cast<double>(*integer) : std::get<double>(operand.content);
  return builder.Scalar(number, peer ? peer.dtype() : DType::kFloat32);
}

Values Add(const Builder& builder, Node node, const Operands& operands, std::vector<Type> hints) {
  if (builder.arena() == nullptr) return Values(hints.size());
  const Value peer = Peer(operands);
  for (const Operand& operand : operands) node.inputs.push_back(Resolve(builder, operand, peer));
  node.generated = true;
  return AddNode(*builder.arena(), std::move(node), std::move(hints));
}

}  // namespace

Value Builder::Scalar(double number, DType dtype) const { return Constant({number}, {}, dtype); }

Value Builder::Index(int64_t number) const {
  return arena_ == nullptr ? Value() : arena_->Literal(DType::kInt64, {}, {{number}});
}

Value Builder::List(const Ints& list) const {
  Contents elements;
  for (const int64_t number : list) elements.push_back({number});
  return arena_ == nullptr ? Value() : arena_->Literal(DType::kInt64, {std::ssize(list)}, elements);
}

Value Builder::Constant(const std::vector<double>& elements, const Ints& dims, DType dtype) const {
  if (arena_ == nullptr) return {};
  // The type of a poisoned value: its fault is recorded already.
  if (dtype == DType::kUndefined && !arena_->faults().empty()) return arena_->Poison();
  if (!IsNumeric(dtype) || ElementCount(dims) != std::ssize(elements)) {
    return Fail(
        Text("cannot make a constant ", dtype, dims, " of ", Count(elements.size(), "number")));
  }
  Contents contents;
  for (const double number : elements) {
    contents.push_back(RealElement(number, DType::kFloat64));
    if (!IsFloat(dtype) && !contents.back().integer.constant()) {
      return Fail(Text("the number ", number, " is no ", dtype));
    }
  }
  return arena_->Literal(dtype, dims, std::move(contents));
}

Values Builder::Op(const std::string& op_type, const Operands& inputs, Attributes attributes,
                   size_t output_count) const {
  return Add(*this, {.op_type = op_type, .attributes = std::move(attributes)}, inputs,
             std::vector<Type>(output_count));
}

Values Builder::CustomOp(const std::string& domain, const std::string& op_type,
                         const Operands& inputs, Attributes attributes,
                         const std::vector<Type>& output_types) const {
  Node node{
      .domain = CanonicalDomain(domain), .op_type = op_type, .attributes = std::move(attributes)};
  return Add(*this, std::move(node), inputs, output_types);
}

Value Builder::Fail(const std::string& message) const {
  return arena_ == nullptr ? Value() : arena_->Fail(message);
}

Value Op(const std::string& op_type, const Operands& inputs, Attributes attributes) {
  for (const Operand& input : inputs) {
    const Value* value = std::get_if<Value>(&input.content);
    if (value == nullptr || value->arena() == nullptr) continue;
    return value->builder().Op(op_type, inputs, std::move(attributes))[0];
  }
  return {};
}

}  // namespace onnxgrad
