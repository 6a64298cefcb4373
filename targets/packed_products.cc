#include "targets/packed_products.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

using Json = nlohmann::json;
using Weights = std::map<std::string, Value>;

// The weights that `matrix` is computed from. None if it takes more than those, or many steps.
Weights SourcesOf(Value matrix) {
  constexpr size_t kMostSteps = 1000;
  Weights weights;
  size_t steps = 0;
  for (Values pending = {matrix}; !pending.empty();) {
    const Value value = pending.back();
    pending.pop_back();
    if (value.def()->tensor != nullptr) {
      weights.emplace(value.def()->name, value);
    } else if (Producer(value) == nullptr || ++steps > kMostSteps) {
      return {};
    } else if (ProducerIf(value, "Less") == nullptr) {  // That is a barrier's.
      std::ranges::copy(Dependencies(*Producer(value)), std::back_inserter(pending));
    }
  }
  return weights;
}

// The product with a computed matrix that the node is, or whose tiles it joins.
const Node* ProductFor(const Node& node) {
  const Node* product = node.Is("Concat") ? Producer(node.inputs[0]) : &node;
  if (node.Is("Concat") && product != nullptr && product->Is("Reshape"))
    product = Producer(product->inputs[0]);
  if (product == nullptr) return nullptr;
  const NodeView n = View(*product);
  const bool is_plain_gemm =
      product->Is("Gemm") && !n.x(2) && n.Int("transA") == 0 && n.Float("alpha", 1) == 1;
  return (product->Is("MatMul") || is_plain_gemm) && Producer(n.x(1)) != nullptr ? product
                                                                                 : nullptr;
}

// Nothing if `entry` does not describe these weights, or `y` is only a tile of the product.
Value Restored(Value x, Value y, const Json& entry, const Weights& weights) {
  if (!entry.contains("inputs") || !entry.contains("attributes") ||
      !entry["attributes"].is_object() ||
      entry["attributes"].value("N", Json()) != y.dim(-1).constant().value_or(0))
    return {};
  // The tiles of a product are Gemms on its input's rows.
  const Node* rows = ProducerIf(x, "Flatten");
  if (rows != nullptr && y.rank() != 2) x = rows->inputs[0];
  Operands inputs = {x};
  for (const Json& name : entry["inputs"]) {
    const auto found = name.is_string() ? weights.find(name.get<std::string>()) : weights.end();
    if (!name.is_null() && found == weights.end()) return {};
    inputs.emplace_back(name.is_null() ? Value() : found->second);
  }
  Attributes attributes;
  for (const auto& item : entry["attributes"].items()) {
    if (!item.value().is_number_integer()) return {};
    attributes.emplace(item.key(), item.value().get<int64_t>());
  }
  return x.builder().CustomOp(kMicrosoftDomain, "MatMulNBits", inputs, attributes, {y.type()})[0];
}

}  // namespace

std::string DescribePackedProducts(const Values& roots) {
  constexpr size_t kBias = 5;  // It stays a node of its own.
  Json products = Json::object();
  for (const Node* node : AllNodes(roots)) {
    if (node->domain != kMicrosoftDomain || node->op_type != "MatMulNBits" || !View(*node).x(1))
      continue;
    Json entry = {{"inputs", Json::array()}, {"attributes", Json::object()}};
    for (size_t i = 1; i < std::min(node->inputs.size(), kBias); ++i) {
      entry["inputs"].push_back(node->inputs[i] ? Json(node->inputs[i].def()->name) : Json());
    }
    for (const auto& [name, attribute] : node->attributes) {
      if (const auto* number = std::get_if<int64_t>(&attribute.content))
        entry["attributes"][name] = *number;
    }
    products[node->inputs[1].def()->name] = std::move(entry);
  }
  return products.empty()
             ? ""
             : products.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

Values RestorePackedProducts(Arena& arena, const Values& roots, const std::string& description) {
  const Json products = Json::parse(description, nullptr, /*allow_exceptions=*/false);
  if (!products.is_object()) return roots;
  const auto hook = [&](const Node& node, const Node&) -> std::optional<Values> {
    const Node* product = ProductFor(node);
    if (product == nullptr) return std::nullopt;
    const Arena::Origin origin(node);
    const Weights weights = SourcesOf(product->inputs[1]);
    for (const auto& [name, weight] : weights) {
      if (!products.contains(name)) continue;
      if (const Value y = Restored(product->inputs[0], node.outputs[0], products[name], weights))
        return Values{y};
    }
    return std::nullopt;
  };
  return Rewriter(arena, hook).Run(roots);
}

}  // namespace onnxgrad
