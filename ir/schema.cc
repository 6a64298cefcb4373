#include "ir/schema.h"

#include <algorithm>
#include <limits>
#include <set>

#include "base/dtype.h"
#include "ir/proto.h"
#include "onnx/defs/data_type_utils.h"
#include "onnx/defs/schema.h"

namespace onnxgrad {
namespace {

using onnx::OpSchema;

size_t ContainerKind(const Type& type) {
  return (type.is_sequence ? 1 : 0) + (type.is_optional ? 2 : 0);
}

uint64_t TypeBit(const Type& type) {
  return uint64_t{1} << (static_cast<uint32_t>(type.dtype) % 64U);
}

}  // namespace

int NewestOpset() {
  return onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
}

int FirstIrVersion(const std::string& domain, int opset) {
  constexpr int kOldest = 8;  // That of opset 18.
  // The first opset of each IR version after the oldest.
  Ints steps;
  if (domain.empty()) steps = {19, 21, 23, 24, 25, 28};
  if (domain == "ai.onnx.ml") steps = {4, 5};
  return kOldest + static_cast<int>(std::ranges::upper_bound(steps, opset) - steps.begin());
}

std::string CanonicalDomain(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

std::vector<std::string> StandardOperators() {
  std::set<std::string> names;
  for (const OpSchema& schema : onnx::OpSchemaRegistry::get_all_schemas()) {
    if (schema.domain().empty()) names.insert(schema.Name());
  }
  return {names.begin(), names.end()};
}

Schema::Schema(const OpSchema& proto) : proto_(proto) {
  const auto convert = [](const OpSchema::FormalParameter& parameter) {
    Formal formal{.name = parameter.GetName(),
                  .type_variable = parameter.GetIsHomogeneous() ? parameter.GetTypeStr() : "",
                  .optional = parameter.GetOption() == OpSchema::Optional,
                  .allowed = std::vector<uint64_t>(4)};
    for (const onnx::DataType name : parameter.GetTypes()) {
      const Type type = TypeFromProto(onnx::Utils::DataTypeUtils::ToTypeProto(name));
      formal.allowed[ContainerKind(type)] |= TypeBit(type);
    }
    return formal;
  };
  std::ranges::transform(proto.inputs(), std::back_inserter(inputs_), convert);
  std::ranges::transform(proto.outputs(), std::back_inserter(outputs_), convert);
}

bool Schema::has_function_body() const {
  return proto_.HasFunction() || proto_.HasContextDependentFunction();
}

bool Schema::HasAttribute(const std::string& name) const {
  return proto_.attributes().contains(name);
}

bool Schema::IsDefault(const std::string& name, const Attribute& attribute) const {
  const auto found = proto_.attributes().find(name);
  return found != proto_.attributes().end() &&
         found->second.default_value.SerializeAsString() ==
             AttributeToProto(name, attribute).SerializeAsString();
}

size_t Schema::min_outputs() const { return proto_.min_output(); }

bool Schema::IsOptionalOutput(size_t index) const {
  return index < outputs_.size() && outputs_[index].optional;
}

std::optional<std::string> Schema::CheckArity(const Node& node, size_t output_count) const {
  const auto outside = [](size_t count, int least, int most,
                          const char* noun) -> std::optional<std::string> {
    const bool too_few = std::cmp_less(count, least);
    if (!too_few && std::cmp_less_equal(count, most)) return std::nullopt;
    return Text("it has ", Count(count, noun), ", but takes at ",
                too_few ? Text("least ", least) : Text("most ", most));
  };
  if (auto fault = outside(node.inputs.size(), proto_.min_input(), proto_.max_input(), "input")) {
    return fault;
  }
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Formal& formal = inputs_[std::min(i, inputs_.size() - 1)];
    if (!node.inputs[i] && !formal.optional) return Text("its input ", formal.name, " is missing");
  }
  return outside(output_count, proto_.min_output(), proto_.max_output(), "output");
}

std::optional<std::string> Schema::CheckAttributes(const Node& node) const {
  for (const auto& [name, attribute] : node.attributes) {
    const auto found = proto_.attributes().find(name);
    if (found == proto_.attributes().end()) return Text("it takes no attribute ", Quote(name));
    if (found->second.type != AttributeKind(attribute)) {
      return Text("its attribute ", Quote(name), " must be of the type ",
                  onnx::AttributeProto::AttributeType_Name(found->second.type));
    }
  }
  for (const auto& [name, attribute] : proto_.attributes()) {
    if (attribute.required && !node.attributes.contains(name)) {
      return Text("its attribute ", Quote(name), " is missing");
    }
  }
  return std::nullopt;
}

std::optional<std::string> Schema::CheckValues(
    const Values& values, const std::vector<Formal>& formals,
    std::vector<std::pair<const std::string*, Value>>& bound) {
  for (size_t i = 0; i < values.size() && !formals.empty(); ++i) {
    const Type& type = values[i].type();
    if (type.dtype == DType::kUndefined) continue;
    const Formal& formal = formals[std::min(i, formals.size() - 1)];
    if ((formal.allowed[ContainerKind(type)] & TypeBit(type)) == 0) {
      return Text("its ", formal.name, " cannot have the type of ", Describe(values[i]));
    }
    if (formal.type_variable.empty()) continue;
    const auto earlier = std::ranges::find_if(
        bound, [&](const auto& entry) { return *entry.first == formal.type_variable; });
    if (earlier == bound.end()) {
      bound.emplace_back(&formal.type_variable, values[i]);
    } else if (earlier->second.dtype() != type.dtype) {
      return Text(Describe(earlier->second), " and ", Describe(values[i]),
                  " must have the same element type; cast one of them");
    }
  }
  return std::nullopt;
}

std::optional<std::string> Schema::CheckTypes(const Node& node) const {
  std::vector<std::pair<const std::string*, Value>> bound;
  const std::optional<std::string> fault = CheckValues(node.inputs, inputs_, bound);
  return fault ? fault : CheckValues(node.outputs, outputs_, bound);
}

const Schema* Schemas::Find(const std::string& domain, const std::string& op_type, int opset) {
  const auto [entry, added] = cache_.try_emplace({domain, op_type, opset});
  if (added) {
    const OpSchema* proto = onnx::OpSchemaRegistry::Schema(
        op_type, opset == 0 ? std::numeric_limits<int>::max() : opset, domain);
    if (proto != nullptr) entry->second = std::make_unique<Schema>(*proto);
  }
  return entry->second.get();
}

}  // namespace onnxgrad
