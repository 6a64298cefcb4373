#include "passes/share_sizes.h"

#include <memory>

#include "absl/container/flat_hash_map.h"
#include "blocks/indexing.h"
#include "ir/dim.h"
#include "ir/dtype.h"
#include "ir/rewrite.h"
#include "ir/text.h"

namespace onnxgrad {
namespace {

class SizeSharing {
 public:
  std::optional<Values> Visit(const Node& node) {
    if (node.scope != nullptr) return std::nullopt;
    Lineage lineage = 0;
    for (const Value input : Dependencies(node)) lineage |= LineageOf(input);
    // After no iteration, onnxruntime gives a loop's stacked outputs other sizes than they declare.
    if (node.Is("Loop")) lineage |= kPastLoop;
    const NodeView n = View(node);
    const bool reads_sizes = node.generated && (node.Is("Shape") || node.Is("Size")) &&
                             node.attributes.empty() && n.x().has_rank() &&
                             (lineage & kPastLoop) == 0;
    const Value shared = reads_sizes && !StaticDims(n.x().type().shape) ? Shared(n) : Value();
    for (const Value output : shared ? Values{shared} : node.outputs) Note(output, lineage);
    return shared ? std::optional(Values{shared}) : std::nullopt;
  }

 private:
  // The inputs of the model that a value depends on, as a set of bits. Sizes are shared only
  // within one lineage, so that inputs whose dims merely have one name keep their own sizes, and
  // the loss still notices labels of another shape.
  using Lineage = uint64_t;
  static constexpr Lineage kPastLoop = Lineage{1} << 63U;

  struct Source {
    Value tensor;
    int64_t axis = 0;
    Value size;
  };

  Lineage LineageOf(Value value) {
    if (value.def()->tensor != nullptr) return 0;
    if (!lineages_.contains(value.def())) Note(value, Lineage{1} << (inputs_++ % 63));
    return lineages_[value.def()];
  }

  void Note(Value value, Lineage lineage) {
    lineages_.try_emplace(value.def(), lineage);
    if (!IsTensor(value.type()) || !value.has_rank() || value.def()->omitted) return;
    for (int64_t axis = 0; axis < value.rank(); ++axis) {
      const Dim& dim = value.shape()[axis];
      if (!dim.constant()) sources_.try_emplace({dim.ToString(), lineage}, Source{value, axis});
    }
  }

  Value Shared(const NodeView& n) {
    const Arena::Origin origin(*n.x().arena(), "sizes", [] { return std::string("a shape"); });
    Operands sizes;
    for (const Dim& dim : n.x().shape()) {
      if (const std::optional<int64_t>& size = dim.constant()) {
        sizes.emplace_back(*size);
        continue;
      }
      const auto found = sources_.find({dim.ToString(), LineageOf(n.x())});
      if (found == sources_.end() || dim.is_unknown()) return {};
      Source& source = found->second;
      if (!source.size) source.size = SizeOf(source.tensor, source.axis);
      sizes.emplace_back(source.size);
    }
    Value& shape = shapes_[{Text(n.x().shape()), LineageOf(n.x())}];
    if (!shape) shape = JoinSizes(n.builder(), sizes);
    return n.op_type() == "Shape" ? shape : AsScalar(Op("ReduceProd", {shape}));
  }

  size_t inputs_ = 0;
  absl::flat_hash_map<const ValueDef*, Lineage> lineages_;
  absl::flat_hash_map<std::pair<std::string, Lineage>, Source> sources_;
  absl::flat_hash_map<std::pair<std::string, Lineage>, Value> shapes_;
};

}  // namespace

Rewriter::Hook SizeSharer() {
  return [sharing = std::make_shared<SizeSharing>()](const Node& node, const Node&) {
    return sharing->Visit(node);
  };
}

}  // namespace onnxgrad
