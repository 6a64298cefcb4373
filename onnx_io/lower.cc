#include "onnx_io/lower.h"

#include "base/dtype.h"
#include "blocks/kernels.h"
#include "blocks/tiles.h"
#include "ir/rewrite.h"
#include "ir/schema.h"
#include "onnx_io/expand.h"
#include "onnx_io/lift.h"

namespace onnxgrad {
namespace {

class Lowering {
 public:
  Lowering(Arena& arena, const LowerOptions& options) : arena_(arena), options_(options) {}

  Values Run(const Values& roots, size_t first_id) {
    return Rewriter(arena_, [this](const Node& node, const Node&) { return Visit(node); })
        .Run(roots, first_id);
  }

  std::optional<Values> Visit(const Node& node) {
    if (AnyPoisoned(node.inputs) || (options_.keeps_kernels && HasKernel(node)) ||
        (options_.keeps_tiled && IsTiled(node)))
      return std::nullopt;
    const size_t first_new = arena_.node_count();
    if (const std::optional<Values> other = options_.before ? options_.before(node) : std::nullopt)
      return Run(*other, first_new);

    const Schema* newest = node.domain.empty() ? arena_.schemas().Find(node) : nullptr;
    if (newest == nullptr || node.call) {
      const std::optional<Values> expanded = node.call ? ExpandNode(node) : TryExpand(node);
      return expanded ? std::optional(Run(*expanded, first_new)) : std::nullopt;
    }
    const Schema* schema = arena_.schemas().Find("", node.op_type, options_.opset);
    std::optional<std::string> obstacle = "it has no such operator";
    if (schema != nullptr) {
      Node older = node;
      const bool changed =
          &schema->proto() != &newest->proto() && Downgrade(*schema, *newest, older);
      obstacle = Obstacle(*schema, older);
      if (!obstacle) {
        if (std::optional<Values> other = options_.after ? options_.after(older) : std::nullopt)
          return other;
        return changed ? std::optional(Place(std::move(older))) : std::nullopt;
      }
    }
    if (const std::optional<Values> expanded = TryExpand(node)) return Run(*expanded, first_new);
    const std::string origin = node.generated ? Text(", made for ", Quote(node.name), ",") : "";
    arena_.Fail(Text(Describe(node), origin, " cannot be written in opset ", options_.opset, ": ",
                     *obstacle, ". Raise `--opset`; above 21, that needs `--target standard`."));
    return std::nullopt;
  }

 private:
  Values Place(Node node) {
    std::vector<Type> types;
    for (const Value output : node.outputs) types.push_back(output.type());
    return arena_.NewNode(std::move(node), std::move(types))->outputs;
  }

  // Gives the node the older schema's form, as far as that is a matter of spelling.
  bool Downgrade(const Schema& schema, const Schema& newest, Node& node) const {
    const NodeView n = View(node);
    if (node.Is("GridSample") && options_.opset < 20 && n.String("mode") != "nearest") {
      node.attributes.insert_or_assign("mode", "bi" + n.String("mode", "linear"));
      return true;
    }
    if (node.Is("DFT") && options_.opset < 20) {
      const std::optional<Ints> axis = n.x(2) ? n.x(2).constant_ints() : Ints{-2};
      if (!axis || axis->size() != 1) return false;
      node.attributes.emplace("axis", n.x().has_rank() ? n.x().axis(axis->front()) : axis->front());
      node.inputs.resize(n.x(1) ? 2 : 1);
      return true;
    }
    const Attributes old_hamming = OldHammingCoefficients();
    return std::erase_if(node.attributes, [&](const auto& entry) {
             const auto& [name, attribute] = entry;
             if (schema.HasAttribute(name)) return false;
             if (node.Is("HammingWindow")) {
               return n.Float(name) == std::get<float>(old_hamming.at(name).content);
             }
             const bool undilated =
                 name == "dilations" && n.IntList(name) == Ints(n.IntList(name).size(), 1);
             return undilated || newest.IsDefault(name, attribute);
           }) > 0;
  }

  // Why the node cannot be written as it is.
  std::optional<std::string> Obstacle(const Schema& schema, const Node& node) const {
    if (auto fault = schema.CheckArity(node, node.outputs.size())) return fault;
    if (auto fault = schema.CheckAttributes(node)) return fault;
    if (auto fault = schema.CheckTypes(node)) return fault;
    const NodeView n = View(node);
    const auto before = [&](int opset, const char* op) {
      return options_.opset < opset && node.Is(op);
    };
    const bool newer_meaning =
        before(21, "GroupNormalization") || (before(19, "Pad") && n.String("mode") == "wrap") ||
        (before(19, "Resize") &&
         n.String("coordinate_transformation_mode") == "half_pixel_symmetric") ||
        (before(20, "GridSample") && n.x().has_rank() && n.x().rank() != 4) ||
        (before(28, "Mod") && n.Int("fmod") == 0 && IsFloat(n.x().dtype())) ||
        (before(29, "HammingWindow") && node.opset >= 29);
    return newer_meaning ? std::optional("it has another meaning there") : std::nullopt;
  }

  Arena& arena_;
  const LowerOptions& options_;
};

}  // namespace

Values Lower(Arena& arena, const Values& roots, const LowerOptions& options) {
  return Lowering(arena, options).Run(roots, 0);
}

Values LowerTiled(Arena& arena, const Values& roots, const LowerOptions& options,
                  const std::function<Values(const Values&, size_t)>& finish) {
  Lowering lowering(arena, options);
  const auto hook = [&](const Node& node, const Node&) -> std::optional<Values> {
    const size_t first_id = arena.node_count();
    const std::optional<Values> results = IsTiled(node) ? lowering.Visit(node) : std::nullopt;
    return results && arena.faults().empty() ? finish(*results, first_id) : results;
  };
  return Rewriter(arena, hook).Run(roots);
}

}  // namespace onnxgrad
