#include "packing/packing.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "autograd/tiling/attention.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "ir/rewrite.h"
#include "onnx_io/expand.h"
#include "packing/attention.h"
#include "packing/demand.h"
#include "passes/simplify.h"

namespace onnxgrad {
namespace {

using Nodes = std::vector<const Node*>;

bool HasGrid(const Port& input) {
  const Value x = input.value;
  return input.role == Role::kInput && IsTensor(input.type) && x.has_rank() && x.rank() > 1 &&
         Varies(x, 0) && Varies(x, 1) && !Same(x.dim(0), x.dim(1));
}

bool IsMask(const Port& input) {
  return HasGrid(input) && input.value.rank() == 2 && absl::StrContains(input.name, "mask");
}

// Differentiation has expanded only those that a gradient passes through.
Values WithoutFusedLayers(Arena& arena, const Rules& rules, Values roots) {
  const auto is_fused = [&rules](const Node& node) {
    const bool is_vendors =
        node.domain == kMicrosoftDomain && node.op_type != "GatherBlockQuantized";
    return (is_vendors || node.Is("Attention") || node.Is("RotaryEmbedding")) &&
           rules.Find(node) == nullptr && CanExpand(node);
  };
  while (arena.faults().empty() &&
         std::ranges::any_of(TopologicalOrder(roots, nullptr),
                             [&](const Node* node) { return is_fused(*node); }))
    roots = ExpandWhere(arena, roots, is_fused);
  return roots;
}

// The padded activations will not exist, so nothing may ask them for their sizes or their type.
Values WithSizesOfGrid(Arena& arena, const TokenGrid& grid, const Values& roots) {
  const auto hook = [&grid](const Node& node, const Node&) -> std::optional<Values> {
    const NodeView n = View(node);
    if (node.Is("CastLike")) return Values{Op("Cast", {n.x()}, {{"to", n.y().dtype()}})};
    if (!node.Is("Shape") || Producer(n.x()) == nullptr || !IsFloat(n.x().dtype()))
      return std::nullopt;
    const Value sizes = grid.SizesOf(n.x());
    return sizes ? std::optional(Values{ShapeNodeResult(n, sizes)}) : std::nullopt;
  };
  return Rewriter(arena, hook).Run(roots);
}

class Packing {
 public:
  Packing(Arena& arena, const Rules& rules, const TokenGrid& grid, const Values& roots,
          const Values& sources)
      : arena_(arena),
        rules_(rules),
        grid_(grid),
        roots_(roots),
        nodes_(TopologicalOrder(roots, nullptr)),
        activity_(rules, {roots[0]}, sources),
        attentions_(FindTileableAttentions(rules, activity_, roots)) {
    absl::erase_if(attentions_,
                   [&grid](const auto& entry) { return !IsSelfAttention(grid, *entry.second); });
  }

  // Nothing if the model does not allow it.
  std::optional<Values> Run(Value mask) {
    if (!FollowAttention() || !ChooseLayers()) return std::nullopt;
    ChooseLastLayer();
    request_.needed = NeededTokens();
    if (!request_.needed) return std::nullopt;
    if (mask) request_.is_real = Cast(mask, DType::kBool);
    FindSources();
    const auto has_runs = [](const TokenSource& source) { return source.axes.run > 1; };
    if (std::ranges::any_of(request_.sources, has_runs)) return std::nullopt;
    layout_ = LayOutTokens(grid_, request_);
    return Rewrite();
  }

 private:
  bool IsAttended(Value x) const { return attended_.contains(x.def()); }

  bool ReadsAttended(const Node& node) const {
    return std::ranges::any_of(Dependencies(node), [this](Value x) { return IsAttended(x); });
  }

  // False unless the attentions form one stack. Two might only share the name of their length.
  bool FollowAttention() {
    size_t stacks = 0;
    for (const Node* node : nodes_) {
      if (const auto found = attentions_.find(node); found != attentions_.end()) {
        const AttentionPattern& pattern = *found->second;
        request_.attentions.push_back(&pattern);
        within_attention_.insert(pattern.nodes.begin(), pattern.nodes.end());
        const auto masks = pattern.inputs.begin() + AttentionPattern::kValues + 1;
        const auto is_attended = [this](Value x) { return IsAttended(x); };
        if (std::any_of(masks, pattern.inputs.end(), is_attended)) return false;
        stacks += std::all_of(pattern.inputs.begin(), masks, is_attended) ? 0 : 1;
      } else if (!ReadsAttended(*node)) {
        continue;
      }
      for (const Value output : node->outputs) attended_.insert(output.def());
    }
    return stacks == 1;
  }

  // The axes of the node's operands, if it can run on packed tokens.
  std::optional<TokenGrid::OperandAxes> AxesIfPackable(const Node& node) const {
    std::optional<TokenGrid::OperandAxes> axes = grid_.AxesOfOperands(node);
    if (!axes || HasCustomRule(rules_, node)) return std::nullopt;
    for (size_t i = 0; i < axes->size(); ++i) {
      if (IsAttended(node.inputs[i]) && !((*axes)[i] && grid_.AxesOf(node.inputs[i])))
        return std::nullopt;
    }
    return axes;
  }

  // All that leads to an attention. False if tokens meet on the way, as in a recurrent layer.
  bool ChooseLayers() {
    for (auto place = nodes_.rbegin(); place != nodes_.rend(); ++place) {
      const Node& node = **place;
      if (const auto found = attentions_.find(&node); found != attentions_.end()) {
        for (size_t i = 0; i <= AttentionPattern::kValues; ++i)
          in_layers_.insert(found->second->inputs[i].def());
        continue;
      }
      if (std::ranges::none_of(node.outputs,
                               [this](Value y) { return in_layers_.contains(y.def()); }))
        continue;
      const std::optional<TokenGrid::OperandAxes> axes = AxesIfPackable(node);
      if (!axes && ReadsAttended(node)) return false;
      if (!axes) continue;
      packed_nodes_[&node] = *axes;
      for (size_t i = 0; i < axes->size(); ++i) {
        if ((*axes)[i] && grid_.AxesOf(node.inputs[i])) in_layers_.insert(node.inputs[i].def());
      }
    }
    return true;
  }

  bool IsPacked(Value x) const {
    return packed_nodes_.contains(Producer(x)) || attentions_.contains(Producer(x));
  }

  static int64_t Width(Value x) {
    int64_t width = 1;
    for (const Dim& dim : x.shape()) width *= dim.constant().value_or(1);
    return width;
  }

  // What follows the last attention, up to where labels or a mask come in. The scores of a large
  // vocabulary stay padded, since they would take long to unpack.
  void ChooseLastLayer() {
    Nodes chosen;
    for (const Node* node : nodes_) {
      if (packed_nodes_.contains(node) || within_attention_.contains(node) || !ReadsAttended(*node))
        continue;
      const std::optional<TokenGrid::OperandAxes> axes = AxesIfPackable(*node);
      bool fits = axes.has_value();
      for (size_t i = 0; fits && i < axes->size(); ++i)
        fits =
            !(*axes)[i] || IsPacked(node->inputs[i]) || in_layers_.contains(node->inputs[i].def());
      if (!fits) continue;
      packed_nodes_[node] = *axes;
      chosen.push_back(node);
    }
    const int64_t widest =
        2 * Width(request_.attentions.back()->inputs[AttentionPattern::kQueries]);
    ValueSet read;
    const auto is_read = [&read](Value y) { return read.contains(y.def()); };
    for (auto node = chosen.rbegin(); node != chosen.rend(); ++node) {
      if (Width((*node)->outputs[0]) > widest && std::ranges::none_of((*node)->outputs, is_read)) {
        packed_nodes_.erase(*node);
      } else {
        read.merge(SetOf((*node)->inputs));
      }
    }
  }

  bool StaysPadded(const Node& node) const {
    return !packed_nodes_.contains(&node) && !within_attention_.contains(&node) &&
           ReadsAttended(node);
  }

  Value NeededTokens() {
    Demand demand(grid_, roots_,
                  [this](Value x) { return !IsAttended(x) && !activity_.IsActive(x); });
    Values read = roots_;
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      if (!StaysPadded(**node)) continue;
      demand.Visit(**node);
      std::ranges::copy(Dependencies(**node), std::back_inserter(read));
    }
    ValueSet seen;
    for (const Value x : read) {
      if (!IsAttended(x) || !seen.insert(x.def()).second) continue;
      // That can only be a node that asks the scores for a size which the grid does not give.
      if (!IsPacked(x) && within_attention_.contains(Producer(x))) return {};
      if (!IsPacked(x)) continue;
      if (grid_.AxesOf(x).value_or(TokenAxes()).run > 1) return {};
      unpacked_.push_back(x);
    }
    return demand.Of(unpacked_);
  }

  void FindSources() {
    ValueSet seen;
    // Two examples' parts of a tensor that trains are not the same because they are equal now.
    const auto check_shared = [this](Value x, TokenAxes axes) {
      if (activity_.IsActive(x) && Varies(x, axes.batch)) request_.may_share = false;
    };
    const auto add = [&](Value x, std::optional<TokenAxes> axes) {
      if (!axes || IsPacked(x) || !seen.insert(x.def()).second) return;
      request_.sources.push_back({x, *axes});
      check_shared(x, *axes);
    };
    for (const Node* node : nodes_) {
      if (const auto packed = packed_nodes_.find(node); packed != packed_nodes_.end()) {
        for (size_t i = 0; i < node->inputs.size(); ++i) add(node->inputs[i], packed->second[i]);
      } else if (const auto found = attentions_.find(node); found != attentions_.end()) {
        const Values& inputs = found->second->inputs;
        for (size_t i = 0; i < inputs.size(); ++i) {
          if (i <= AttentionPattern::kValues) add(inputs[i], grid_.AxesOf(inputs[i]));
          if (i > AttentionPattern::kValues) check_shared(inputs[i], AxesOfMask(inputs[i]));
        }
      }
    }
  }

  Type PackedType(Value padded) const {
    Type type = padded.type();
    if (const std::optional<TokenAxes> axes = grid_.AxesOf(padded); axes && type.shape) {
      (*type.shape)[axes->batch] = grid_.PerExample(padded.dim(axes->batch)).value_or(1);
      (*type.shape)[axes->token] = layout_.tokens.places.dim(0) * axes->run;
    }
    return type;
  }

  Value Packed(Value x, std::optional<TokenAxes> axes) {
    if (!axes) return x;
    Value& packed = packed_[x.def()];
    if (!packed) packed = grid_.Select(x, *axes, layout_.tokens);
    return packed;
  }

  Value RowsOf(Value padded) const {
    const int64_t run = grid_.AxesOf(padded).value_or(TokenAxes()).run;
    return run == 1 ? row_length_ : row_length_ * run;
  }

  Values PackedNode(const Node& node, const TokenGrid::OperandAxes& axes) {
    Node copy = node;
    for (size_t i = 0; i < axes.size(); ++i) copy.inputs[i] = Packed(node.inputs[i], axes[i]);
    std::vector<Type> types;
    for (const Value output : node.outputs) types.push_back(PackedType(output));
    if (node.Is("Reshape") || node.Is("Flatten") || node.Is("Expand")) {
      Operands sizes;
      for (const Dim& dim : types[0].shape.value_or(Shape()))
        sizes.push_back(dim.constant() ? Operand(*dim.constant())
                                       : Operand(RowsOf(node.outputs[0])));
      const auto resize = node.Is("Expand") ? Expand : Reshape;
      return {WithShape(resize(copy.inputs[0], sizes), types[0].shape)};
    }
    const Values& outputs = arena_.NewNode(std::move(copy), std::move(types))->outputs;
    for (size_t i = 0; i < outputs.size(); ++i)
      outputs[i].def()->omitted = node.outputs[i].def()->omitted;
    return outputs;
  }

  Values Rewrite() {
    row_length_ = SizeOf(layout_.tokens.places, 0);
    auto keys = layout_.keys.begin();
    for (const Node* node : nodes_) {
      const Arena::Origin origin(*node);
      if (const auto packed = packed_nodes_.find(node); packed != packed_nodes_.end()) {
        const Values outputs = PackedNode(*node, packed->second);
        for (size_t i = 0; i < outputs.size(); ++i) packed_[node->outputs[i].def()] = outputs[i];
      } else if (const auto found = attentions_.find(node); found != attentions_.end()) {
        Values inputs = found->second->inputs;
        for (size_t i = 0; i <= AttentionPattern::kValues; ++i)
          inputs[i] = Packed(inputs[i], grid_.AxesOf(inputs[i]));
        packed_[node->outputs[0].def()] = PackedAttention(rules_, found->second, inputs, layout_,
                                                          *keys++, PackedType(node->outputs[0]));
      }
    }
    Rewriter rewriter(arena_);
    for (const Value x : unpacked_)
      rewriter.Substitute(x, grid_.Unpack(packed_.at(x.def()), layout_.index, x));
    for (const Node* node : nodes_) {
      if (StaysPadded(*node)) rewriter.Visit(*node);
    }
    return rewriter.Mapped(roots_);
  }

  Arena& arena_;
  const Rules& rules_;
  const TokenGrid& grid_;
  const Values& roots_;
  const Nodes nodes_;
  const Activity activity_;
  Attentions attentions_;
  absl::flat_hash_set<const Node*> within_attention_;
  ValueSet attended_;   // What depends on an attention's output.
  ValueSet in_layers_;  // What an attention depends on token by token.
  absl::flat_hash_map<const Node*, TokenGrid::OperandAxes> packed_nodes_;
  Values unpacked_;  // The results of packed nodes that padded ones read.
  LayoutRequest request_;
  Layout layout_;
  Value row_length_;
  absl::flat_hash_map<const ValueDef*, Value> packed_;
};

}  // namespace

std::optional<Values> PackTokens(Arena& arena, const Rules& rules, const Ports& inputs,
                                 const Values& constants, const Values& roots,
                                 const Values& sources, bool is_decoder) {
  auto input = std::ranges::find_if(inputs, IsMask);
  const Value mask = input != inputs.end() ? input->value : Value();
  if (!mask && is_decoder) input = std::ranges::find_if(inputs, HasGrid);
  if (input == inputs.end()) return std::nullopt;

  const Arena::Origin origin(arena, "packing", [] { return std::string("packing the tokens"); });
  const TokenGrid grid(input->value);
  // Equal masks of the layers become one, and are then examined once.
  const Values plain = Simplify(
      arena, WithSizesOfGrid(arena, grid, WithoutFusedLayers(arena, rules, roots)), constants);
  if (!arena.faults().empty()) return std::nullopt;
  return Packing(arena, rules, grid, plain, sources).Run(mask);
}

}  // namespace onnxgrad
