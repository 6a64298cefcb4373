// The last product and its cross-entropy for a tile of positions at a time. The loss is a sum, so a
// tile's gradients need nothing from the others, and are taken while its scores exist.

#include <algorithm>
#include <memory>

#include "autograd/activity.h"
#include "autograd/composites/recognize.h"
#include "autograd/tiling/replay.h"
#include "autograd/tiling/tiling.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "blocks/likelihood.h"
#include "blocks/normalize.h"
#include "blocks/tiles.h"
#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

constexpr char kTiledLoss[] = "TiledLoss";

// The nodes that have the classes as their last axis, and what they read.
struct Head {
  // The tiled node's inputs are the labels, the class weights, and then these two.
  static constexpr size_t kFirstFeatures = 2;
  Values features;  // With a row for each position.
  Values others;
  std::vector<const Node*> nodes;  // In order; the last gives the scores.
  LikelihoodOptions options;

  Values inputs() const {
    Values all = features;
    all.insert(all.end(), others.begin(), others.end());
    return all;
  }
  bool HasRows(size_t input) const {
    return input == 0 || (input >= kFirstFeatures && input < kFirstFeatures + features.size());
  }
  int64_t classes() const { return nodes.back()->outputs[0].dim(-1).constant().value_or(1); }
  int64_t tile_rows() const {
    // Each tile reads the whole weight, and unpacks a quantized one.
    return std::clamp<int64_t>((int64_t{3} << 22U) / classes(), 64, 256);
  }
};

bool IsReshaping(const Node& node) {
  return node.Is("Reshape") || node.Is("Flatten") || node.Is("Squeeze") || node.Is("Unsqueeze");
}

bool IsLinear(const Node& node) {
  const NodeView n = View(node);
  if (!n.x().has_rank() || n.x().rank() < 2) return false;
  return node.IsMicrosoft("MatMulNBits") ||
         (node.Is("MatMul") && n.x(1).has_rank() && n.x(1).rank() == 2) ||
         (node.Is("Gemm") && n.Int("transA") == 0 &&
          (!n.x(2) || (n.x(2).has_rank() && n.x(2).rank() < 2)));
}

void AddOnce(Value value, Values& values) {
  if (value && std::ranges::count(values, value.def(), &Value::def) == 0) values.push_back(value);
}

// False unless each row of `scores` follows from the same row of some products' inputs.
bool TraceHead(Value scores, const Rules& rules, size_t depth, Head& head) {
  constexpr size_t kMostSteps = 16;
  const Node* node = Producer(scores);
  if (node == nullptr || !scores.has_rank() || depth > kMostSteps || HasCustomRule(rules, *node))
    return false;
  if (std::ranges::count(head.nodes, node) > 0) return true;
  const Values& inputs = node->inputs;
  if (IsReshaping(*node)) {
    if (!Same(inputs[0].dim(-1), scores.dim(-1)) || !TraceHead(inputs[0], rules, depth + 1, head))
      return false;
  } else if (IsElementwise(*node)) {
    for (const Value input : inputs) {
      if (!input || (input.has_rank() && input.rank() < 2)) {
        AddOnce(input, head.others);
      } else if (!SameShape(input.type().shape, scores.type().shape) ||
                 !TraceHead(input, rules, depth + 1, head)) {
        return false;
      }
    }
  } else if (!inputs.empty() && IsLinear(*node)) {
    AddOnce(inputs[0], head.features);
    for (size_t i = 1; i < inputs.size(); ++i) AddOnce(inputs[i], head.others);
  } else {
    return false;
  }
  head.nodes.push_back(node);
  return true;
}

Value LossOfRows(const Head& head, const Values& inputs) {
  Replay replay(head.inputs(), {inputs.begin() + Head::kFirstFeatures, inputs.end()});
  for (const Node* node : head.nodes) {
    replay.Set(node->outputs[0], IsReshaping(*node) ? replay[node->inputs[0]] : replay.Run(*node));
  }
  Arena& arena = *inputs[0].arena();
  const size_t first_id = arena.node_count();
  LikelihoodOptions options = head.options;
  options.class_weights = inputs[1];
  const Value scores = replay[head.nodes.back()->outputs[0]];
  const Value sum = SumAll(CrossEntropyTerms(scores, inputs[0], options).losses);
  return RecognizeComposites(arena, {sum}, {[](const std::string&) { return false; }}, first_id)[0];
}

// The places of the labels that count. The first is always among them, so that no tile is empty.
Value CountedRows(Value labels, const Ints& ignored_labels) {
  const Value counts = Not(IsIgnored(labels, ignored_labels)) | Equal(Iota(SizeOf(labels, 0)), 0);
  return TruePlaces(counts, "counted_labels");
}

// Gives the sum, then its gradients.
Values ExpandTiledLoss(const Head& head, const Rules& rules, const NodeView& n) {
  Values inputs = n.inputs();
  inputs[0] = Flat(inputs[0]);
  // With pinned dims, all shapes must stay constants.
  const bool skips = !inputs[0].dim(0).constant() && !head.options.ignored_labels.empty();
  const Value counted = skips ? CountedRows(inputs[0], head.options.ignored_labels) : Value();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i > 0 && head.HasRows(i)) inputs[i] = Rows(inputs[i]);
    if (skips && head.HasRows(i)) inputs[i] = Gather(inputs[i], counted);
  }

  const Ints wanted = n.IntList(kWanted);
  std::vector<TiledResult> results = {{n.y().type(), n.builder().List({})}};
  for (const int64_t i : wanted) {
    results.push_back(
        {inputs[i].type(), ShapeOf(inputs[i]), head.HasRows(i) ? std::optional(0) : std::nullopt});
  }
  const auto loss = [&head](const Values& parts) { return LossOfRows(head, parts); };
  Values outputs =
      OverTiles(SizeOf(inputs[0], 0), head.tile_rows(), results, [&](const Tile& tile) {
        Values parts = inputs;
        for (size_t i = 0; i < inputs.size(); ++i) {
          if (head.HasRows(i)) parts[i] = tile.AfterPreviousTile(tile.Of(inputs[i], 0));
        }
        return ValueAndGradients(rules, loss, parts, wanted, Value());
      });

  for (size_t i = 0; i < wanted.size(); ++i) {
    Value& gradient = outputs[i + 1] = Widen(outputs[i + 1]);
    if (!head.HasRows(wanted[i])) continue;
    const Value features = n.x(wanted[i]);
    if (skips) gradient = GatherAdjoint(Rows(features), counted, gradient, 0);
    gradient = ReshapeLike(gradient, features);
  }
  return outputs;
}

Grads TiledLossRule(Backward& n) {
  Grads gradients(n.inputs().size());
  size_t output = 0;
  for (const int64_t i : n.IntList(kWanted)) {
    const Value unit = n.y(++output);
    gradients[i] = unit * Cast(n.dy(), unit.dtype());
  }
  return gradients;
}

// The sizes of one of the head's values, from those of its features. Empty if they do not show.
Value SizesOf(Value scores, Value features) {
  const Value classes = SizeOf(scores, -1);
  if (scores.rank() == 2) return Concat({SizeOf(Rows(features), 0), classes}, 0);
  while (features.has_rank()) {
    Shape expected = features.shape();
    if (!expected.empty()) expected.back() = scores.dim(-1);
    if (SameShape(expected, scores.type().shape))
      return Concat({ShapeOf(features, 0, features.rank() - 1), classes}, 0);
    if (Producer(features) == nullptr || !IsReshaping(*Producer(features))) break;
    features = Producer(features)->inputs[0];
  }
  return {};
}

// Nothing if the scores are few, or come from another kind of layer.
std::optional<Head> FindHead(const Node& sum, const Rules& rules, const Activity& activity,
                             bool also_if_trained) {
  const NodeView n = View(sum);
  Head head{.options = OptionsOfSum(n)};
  if (!activity.IsActive(sum) || !TraceHead(n.x(1), rules, 0, head) || head.features.empty())
    return std::nullopt;
  const std::optional<int64_t> rows = Product(n.x(2).shape()).constant();
  const auto is_trained_matrix = [&](Value x) {
    return activity.IsActive(x) &&
           !AtMost(Product(x.shape()), head.classes() * head.tile_rows() / 2);
  };
  const bool has_both_roles = SetOf(head.inputs()).size() < head.inputs().size();
  if ((rows && rows <= head.tile_rows()) || has_both_roles ||
      (!also_if_trained && std::ranges::any_of(head.others, is_trained_matrix))) {
    return std::nullopt;
  }
  return head;
}

Value TiledSum(const std::shared_ptr<const Head>& head, const Rules& rules,
               const Activity& activity, const Node& sum, const Rewriter& rewriter) {
  Values inputs = {View(sum).x(2), View(sum).x(3)};
  std::ranges::copy(head->inputs(), std::back_inserter(inputs));
  Ints wanted;
  std::vector<Type> types = {sum.outputs[0].type()};
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i] || !activity.IsActive(inputs[i])) continue;
    wanted.push_back(static_cast<int64_t>(i));
    types.push_back(TensorType(AccumulatorType(inputs[i].dtype()), inputs[i].type().shape));
  }
  const auto expand = [head, &rules](const NodeView& n) {
    return ExpandTiledLoss(*head, rules, n);
  };
  return sum.outputs[0]
      .arena()
      ->NewNode({.domain = kInternalDomain,
                 .op_type = kTiledLoss,
                 .inputs = rewriter.Mapped(inputs),
                 .attributes = {{kWanted, wanted},
                                {"features", head->features.size()},
                                {"ignored", head->options.ignored_labels}},
                 .generated = true,
                 .call = expand},
                types)
      ->outputs[0];
}

}  // namespace

Values TileHead(Arena& arena, const Rules& rules, const Values& roots, const Values& sources,
                bool also_if_trained) {
  std::vector<const Node*> sums = TopologicalOrder(roots, nullptr);
  std::erase_if(sums, [](const Node* node) {
    return node->domain != kInternalDomain || node->op_type != kCrossEntropySum;
  });
  if (sums.empty()) return roots;
  const Activity activity(rules, {roots[0]}, sources);
  absl::flat_hash_map<const Node*, std::shared_ptr<const Head>> heads;  // By their sums and nodes.
  for (const Node* sum : sums) {
    std::optional<Head> found = FindHead(*sum, rules, activity, also_if_trained);
    if (!found) continue;
    const auto head = heads[sum] = std::make_shared<const Head>(*std::move(found));
    for (const Node* node : head->nodes) heads[node] = head;
  }
  if (heads.empty()) return roots;

  Rewriter rewriter(arena, [&](const Node& node, const Node& original) -> std::optional<Values> {
    const Arena::Origin origin(node);
    if (node.Is("Shape") && heads.contains(Producer(original.inputs[0])) &&
        node.inputs[0].rank() > 1) {
      const Value features = rewriter.Mapped(heads.at(Producer(original.inputs[0]))->features[0]);
      if (const Value sizes = SizesOf(node.inputs[0], features))
        return Values{ShapeNodeResult(View(node), sizes)};
    }
    if (node.op_type != kCrossEntropySum || !heads.contains(&original)) return std::nullopt;
    return Values{TiledSum(heads.at(&original), rules, activity, original, rewriter)};
  });
  const Values tiled = rewriter.Run(roots);

  // Scores that something else reads exist whole anyway, and tiles would compute them twice.
  const std::vector<const Node*> left = TopologicalOrder(tiled, nullptr);
  const auto is_left = [&](const auto& entry) {
    return entry.first->op_type != kCrossEntropySum &&
           std::ranges::count(left, Producer(rewriter.Mapped(entry.first->outputs[0]))) > 0;
  };
  return std::ranges::any_of(heads, is_left) ? roots : tiled;
}

Value CountsInTiledHead(const Node& node, size_t input) {
  if (node.domain != kInternalDomain || node.op_type != kTiledLoss) return {};
  const NodeView n = View(node);
  const bool has_rows =
      input >= Head::kFirstFeatures && input < Head::kFirstFeatures + n.Int("features");
  const Value is_ignored = has_rows ? IsIgnored(n.x(0), n.IntList("ignored")) : Value();
  return is_ignored ? Not(is_ignored) : Value();
}

void AddTiledLossRules(Rules& rules) {
  rules.Add(kInternalDomain, kCrossEntropySum, [](Backward& n) { return Grads{n.dy()}; })
      .AnyRank()
      .Only({0});
  rules.Add(kInternalDomain, kTiledLoss, TiledLossRule).AnyRank();
}

}  // namespace onnxgrad
