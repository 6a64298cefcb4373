#include "parameters/adapters/merge.h"

#include "absl/container/flat_hash_set.h"
#include "ir/rewrite.h"
#include "parameters/adapters/add.h"
#include "parameters/adapters/matrix.h"

namespace onnxgrad {
namespace {

// The weight gains `scale * a @ b`, or its transpose.
struct Merge {
  TensorPtr a;
  TensorPtr b;
  bool transposed = false;
  double scale = 1;

  bool operator==(const Merge&) const = default;
};

absl::StatusOr<TensorPtr> MergedTensor(const TensorPtr& weight, const Merge& merge) {
  ASSIGN_OR_RETURN(const Matrix a, ReadMatrix(*merge.a));
  ASSIGN_OR_RETURN(const Matrix b, ReadMatrix(*merge.b));
  return merge.transposed ? PlusProduct(weight, merge.scale * b.transpose(), a.transpose())
                          : PlusProduct(weight, a, merge.scale * b);
}

// The value before any change of its type or layout.
Value Source(Value value) {
  while (ProducerIf(value, "Cast") != nullptr || ProducerIf(value, "Transpose") != nullptr)
    value = Producer(value)->inputs[0];
  return value;
}

std::optional<WeightProduct> FloatProductOf(Value value) {
  const Node* node = Producer(value);
  std::optional<WeightProduct> product = node == nullptr ? std::nullopt : AsWeightProduct(*node);
  return product && !product->is_fused && !product->operand.quantized ? product : std::nullopt;
}

bool HasSuffix(const WeightProduct& product, const char* suffix) {
  return product.operand.weight.def()->name.ends_with(suffix);
}

// What `update` adds to the weight of `base`, if it has the form that add.cc gives it.
std::optional<Merge> MatchUpdate(const WeightProduct& base, Value update) {
  const std::optional<WeightProduct> up = FloatProductOf(Source(update));
  if (!up) return std::nullopt;
  // Simplification drops a scale of one.
  const Node* scaling = ProducerIf(up->x, "Mul");
  const std::optional<double> scale = scaling == nullptr ? 1 : scaling->inputs[1].constant_scalar();
  const std::optional<WeightProduct> down =
      FloatProductOf(scaling == nullptr ? up->x : scaling->inputs[0]);
  if (!scale || !down || !Identical(Source(down->x), Source(base.x)) || base.alpha == 0 ||
      down->input_size != base.input_size || up->output_size != base.output_size) {
    return std::nullopt;
  }
  const bool is_reversed = HasSuffix(*down, kAdapterBSuffix);
  const WeightProduct& a = is_reversed ? *up : *down;
  const WeightProduct& b = is_reversed ? *down : *up;
  if (!HasSuffix(a, kAdapterASuffix) || !HasSuffix(b, kAdapterBSuffix) ||
      a.rows_are_outputs != is_reversed || b.rows_are_outputs != is_reversed) {
    return std::nullopt;
  }
  return Merge{.a = a.operand.weight.def()->tensor,
               .b = b.operand.weight.def()->tensor,
               .transposed = base.rows_are_outputs != is_reversed,
               .scale = *scale * down->alpha * up->alpha / base.alpha};
}

class Merger {
 public:
  explicit Merger(const Values& roots) : roots_(roots), nodes_(AllNodes(roots)) {
    for (const Node* node : nodes_) {
      if (node->Is("Add")) MatchSum(*node);
    }
    // A weight may change only if its adapted products alone read it, and only their sums them.
    for (const Node* node : nodes_) {
      for (size_t slot = 0; slot < node->inputs.size(); ++slot) CheckRead(*node, slot);
      for (const Graph* graph : Subgraphs(*node)) {
        for (const Value output : graph->outputs) Preserve(output);
      }
    }
    for (const Value root : roots) Preserve(root);
  }

  Values Run(Arena& arena) const {
    Rewriter rewriter(arena, [this](const Node& node, const Node& original) {
      const bool is_merged =
          sums_.contains(&original) && IsMerged(bases_.at(original.inputs[0].def()).operand.weight);
      return is_merged ? std::optional(Values{node.inputs[0]}) : std::nullopt;
    });
    for (const auto& [weight, merge] : merges_) {
      if (preserved_.contains(weight)) continue;
      const absl::StatusOr<TensorPtr> merged = MergedTensor(weight->tensor, merge);
      arena.faults().Add(merged.status());
      if (merged.ok())
        rewriter.Substitute({&arena, weight}, arena.NewWeight(*merged, weight->name));
    }
    return rewriter.Run(roots_);
  }

 private:
  bool IsMerged(Value weight) const { return !preserved_.contains(weight.def()); }

  void MatchSum(const Node& sum) {
    const std::optional<WeightProduct> base = FloatProductOf(sum.inputs[0]);
    if (!base || base->operand.weight.def()->tensor->data.size() == 0) return;
    const std::optional<Merge> merge = MatchUpdate(*base, sum.inputs[1]);
    if (!merge) return;
    sums_.insert(&sum);
    bases_.emplace(sum.inputs[0].def(), *base);
    ValueDef* weight = base->operand.weight.def();
    if (merges_.emplace(weight, *merge).first->second != *merge) preserved_.insert(weight);
  }

  void CheckRead(const Node& node, size_t slot) {
    const Value input = node.inputs[slot];
    if (node.Is("Shape") || node.Is("Size") || (node.Is("CastLike") && slot == 1)) return;
    if (slot == 0 && (sums_.contains(&node) || TraceWeight(node.outputs[0]).weight)) return;
    const auto base = bases_.find(node.outputs[0].def());
    if (base == bases_.end() || slot != (base->second.weight_is_left ? 0 : 1)) Preserve(input);
  }

  // Keeps `value` what it is, by not merging the weight that it stems from.
  void Preserve(Value value) {
    if (const auto base = bases_.find(value.def()); base != bases_.end())
      preserved_.insert(base->second.operand.weight.def());
    preserved_.insert(TraceWeight(value).weight.def());
  }

  const Values& roots_;
  std::vector<const Node*> nodes_;
  absl::flat_hash_set<const Node*> sums_;                      // Of a product and its update.
  absl::flat_hash_map<const ValueDef*, WeightProduct> bases_;  // Those products, by their outputs.
  absl::flat_hash_map<ValueDef*, Merge> merges_;               // By weight.
  ValueSet preserved_;
};

}  // namespace

Values MergeAdapters(Arena& arena, const Values& roots) { return Merger(roots).Run(arena); }

}  // namespace onnxgrad
