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
    } else {
      std::ranges::copy(Dependencies(*Producer(value)), std::back_inserter(pending));
    }
  }
  return weights;
}

// Nothing if `entry` does not describe these weights.
Value Restored(const NodeView& product, const Json& entry, const Weights& weights) {
  if (!entry.contains("inputs") || !entry.contains("attributes")) return {};
  Operands inputs = {product.x()};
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
  return product.builder().CustomOp(kMicrosoftDomain, "MatMulNBits", inputs, attributes,
                                    {product.y().type()})[0];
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
    const NodeView n = View(node);
    const bool is_plain_gemm =
        node.Is("Gemm") && !n.x(2) && n.Int("transA") == 0 && n.Float("alpha", 1) == 1;
    if ((!node.Is("MatMul") && !is_plain_gemm) || Producer(n.x(1)) == nullptr) return std::nullopt;
    const Arena::Origin origin(node);
    const Weights weights = SourcesOf(n.x(1));
    for (const auto& [name, weight] : weights) {
      if (!products.contains(name)) continue;
      if (const Value y = Restored(n, products[name], weights)) return Values{y};
    }
    return std::nullopt;
  };
  return Rewriter(arena, hook).Run(roots);
}

}  // namespace onnxgrad
