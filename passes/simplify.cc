#include "passes/simplify.h"

#include <algorithm>

#include "base/dim.h"
#include "base/dtype.h"
#include "ir/proto.h"
#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

Value Folded(Value value) {
  const std::optional<Contents>& contents = value.def()->contents;
  const std::optional<Ints> dims = contents ? StaticDims(value.type().shape) : std::nullopt;
  if (!dims || !std::ranges::all_of(*contents, IsConstant)) return {};
  return value.arena()->Literal(value.dtype(), *dims, *contents);
}

// The input that the node hands on unchanged, if any.
Value Unchanged(const Node& node) {
  const Value y = node.outputs[0];
  const bool keeps_type =
      node.Is("Cast") && IsTyped(y.type()) && y.dtype() == node.inputs[0].dtype();
  if (node.Is("Identity") || keeps_type) return node.inputs[0];
  if (!node.Is("Mul")) return {};
  for (const size_t i : {0, 1}) {
    const Value factor = node.inputs[1 - i];
    if (factor.has_rank() && factor.rank() == 0 && factor.constant_scalar() == 1)
      return node.inputs[i];
  }
  return {};
}

// Equal for two nodes that compute the same.
std::string KeyOf(const Node& node) {
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  std::string signature = Text(node.op_type, " ", address(node.scope), " ");
  for (const Value output : node.outputs) signature += output.def()->omitted ? '-' : '+';
  for (const Value input : node.inputs) absl::StrAppend(&signature, " ", address(input.def()));
  for (const auto& [name, attribute] : node.attributes) {
    signature += AttributeToProto(name, attribute).SerializeAsString();
  }
  return signature;
}

}  // namespace

Values Simplify(Arena& arena, const Values& roots, const Values& constants,
                const Rewriter::Hook& prefer, size_t first_id) {
  absl::flat_hash_map<std::string, const Node*> earlier;
  Rewriter rewriter(arena, [&](const Node& node, const Node& original) -> std::optional<Values> {
    if (prefer) {
      if (std::optional<Values> preferred = prefer(node, original)) return preferred;
    }
    if (!node.domain.empty() || IsRandom(node) || !Subgraphs(node).empty()) return std::nullopt;
    Values folded;
    std::ranges::transform(node.outputs, std::back_inserter(folded), Folded);
    if (std::ranges::all_of(folded, &Value::operator bool)) return folded;
    if (const Value same = Unchanged(node)) {
      ValueDef& source = *same.def();
      if (source.producer != nullptr && source.scope == node.scope) {
        source.type = BothTypes(source.type, node.outputs[0].type());
      }
      return Values{same};
    }
    const auto [twin, is_first] = earlier.try_emplace(KeyOf(node), &node);
    return is_first ? std::nullopt : std::optional(twin->second->outputs);
  });
  for (const Value constant : constants) {
    if (const Value literal = Folded(constant)) rewriter.Substitute(constant, literal);
  }
  return rewriter.Run(roots, first_id);
}

}  // namespace onnxgrad
