#include "ir/proto.h"

#include <array>

#include "base/dim.h"
#include "base/dtype.h"

namespace onnxgrad {
namespace {

using onnx::AttributeProto;

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace

Dim SymbolNamed(const std::string& name) {
  // Converters write these for "any size", without meaning that two of them are equal.
  const bool placeholder = name.empty() || name == "?" || name == "None" || name == "-1";
  return placeholder ? Dim() : Dim::Symbol(name);
}

std::string ResolvedName(const Dim& dim) { return IsResolved(dim) ? dim.ToString() : ""; }

Type TypeFromProto(const onnx::TypeProto& proto, const DimReader& read) {
  Type type;
  const onnx::TypeProto* inner = &proto;
  type.is_optional = inner->has_optional_type();
  if (type.is_optional) inner = &inner->optional_type().elem_type();
  type.is_sequence = inner->has_sequence_type();
  if (type.is_sequence) inner = &inner->sequence_type().elem_type();
  if (inner->value_case() == onnx::TypeProto::VALUE_NOT_SET) return {};
  if (!inner->has_tensor_type()) return {.other = proto.SerializeAsString()};

  const int32_t number = inner->tensor_type().elem_type();
  if (onnx::TensorProto::DataType_IsValid(number)) type.dtype = static_cast<DType>(number);
  if (!inner->tensor_type().has_shape()) return type;
  Shape& shape = type.shape.emplace();
  for (const auto& dim : inner->tensor_type().shape().dim()) {
    if (dim.has_dim_param()) {
      shape.push_back(read(dim.dim_param()));
    } else {
      shape.push_back(dim.has_dim_value() && dim.dim_value() >= 0 ? Dim(dim.dim_value()) : Dim());
    }
  }
  return type;
}

onnx::TypeProto TypeToProto(const Type& type, const DimWriter& write) {
  onnx::TypeProto proto;
  if (!IsTyped(type) || (!type.other.empty() && proto.ParseFromString(type.other))) return proto;
  onnx::TypeProto* inner = &proto;
  if (type.is_optional) inner = inner->mutable_optional_type()->mutable_elem_type();
  if (type.is_sequence) inner = inner->mutable_sequence_type()->mutable_elem_type();
  inner->mutable_tensor_type()->set_elem_type(static_cast<int32_t>(type.dtype));
  if (!type.shape) return proto;
  onnx::TensorShapeProto* shape = inner->mutable_tensor_type()->mutable_shape();
  for (const Dim& dim : *type.shape) {
    auto* written = shape->add_dim();
    if (const auto& size = dim.constant()) {
      written->set_dim_value(*size);
    } else if (std::string name = dim.is_unknown() ? "" : write(dim); !name.empty()) {
      written->set_dim_param(std::move(name));
    }
  }
  return proto;
}

onnx::TensorProto TensorHeader(const Tensor& tensor, const std::string& name) {
  onnx::TensorProto proto;
  if (!name.empty()) proto.set_name(name);
  proto.set_data_type(static_cast<int32_t>(tensor.dtype));
  proto.mutable_dims()->Add(tensor.dims.begin(), tensor.dims.end());
  return proto;
}

absl::StatusOr<onnx::TensorProto> TensorToProto(const Tensor& tensor, const std::string& name) {
  onnx::TensorProto proto = TensorHeader(tensor, name);
  if (!tensor.serialized_elements) {
    ASSIGN_OR_RETURN(*proto.mutable_raw_data(), tensor.data.Read());
  } else if (!proto.MergeFromString(*tensor.serialized_elements)) {
    return BadFile("the elements of ", Quote(name), " are damaged");
  }
  return proto;
}

AttributeProto::AttributeType AttributeKind(const Attribute& attribute) {
  // In the order of the variant's alternatives.
  constexpr std::array kKinds = {AttributeProto::INT,    AttributeProto::FLOAT,
                                 AttributeProto::STRING, AttributeProto::INTS,
                                 AttributeProto::FLOATS, AttributeProto::STRINGS,
                                 AttributeProto::TENSOR, AttributeProto::GRAPH};
  const size_t index = attribute.content.index();
  return index < kKinds.size() ? kKinds[index] : AttributeToProto("", attribute).type();
}

Attribute PlainAttributeFromProto(const AttributeProto& proto) {
  switch (proto.type()) {
    case AttributeProto::INT:
      return proto.i();
    case AttributeProto::FLOAT:
      return proto.f();
    case AttributeProto::STRING:
      return proto.s();
    case AttributeProto::INTS:
      return Ints(proto.ints().begin(), proto.ints().end());
    case AttributeProto::FLOATS:
      return std::vector<float>(proto.floats().begin(), proto.floats().end());
    case AttributeProto::STRINGS:
      return std::vector<std::string>(proto.strings().begin(), proto.strings().end());
    default:
      return Attribute::Serialized{proto.SerializeAsString()};
  }
}

AttributeProto AttributeToProto(const std::string& name, const Attribute& attribute) {
  AttributeProto proto;
  const auto add_all = [](auto* field, const auto& list) { field->Add(list.begin(), list.end()); };
  std::visit(
      Overloaded{
          [&](int64_t number) { proto.set_i(number); },
          [&](float number) { proto.set_f(number); },
          [&](const std::string& text) { proto.set_s(text); },
          [&](const Ints& list) { add_all(proto.mutable_ints(), list); },
          [&](const std::vector<float>& list) { add_all(proto.mutable_floats(), list); },
          [&](const std::vector<std::string>& list) { add_all(proto.mutable_strings(), list); },
          [&](const TensorPtr& tensor) { *proto.mutable_t() = *TensorToProto(*tensor, ""); },
          [&](const Graph*) { proto.mutable_g(); },
          [&](const Attribute::Serialized& other) {
            if (!proto.ParseFromString(other.proto)) proto.Clear();
          },
      },
      attribute.content);
  proto.set_name(name);
  if (!std::holds_alternative<Attribute::Serialized>(attribute.content)) {
    proto.set_type(AttributeKind(attribute));
  }
  return proto;
}

onnx::NodeProto StandaloneNode(const Node& node, size_t output_count) {
  onnx::NodeProto proto;
  proto.set_domain(node.domain);
  proto.set_op_type(node.op_type);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    proto.add_input(node.inputs[i] ? Text("x", i) : "");
  }
  for (size_t i = 0; i < output_count; ++i) {
    const bool omitted = i < node.outputs.size() && node.outputs[i].def()->omitted;
    proto.add_output(omitted ? "" : Text("y", i));
  }
  for (const auto& [name, attribute] : node.attributes) {
    *proto.add_attribute() = AttributeToProto(name, attribute);
  }
  return proto;
}

}  // namespace onnxgrad
