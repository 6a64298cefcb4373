// Each expert computes only the tokens that chose it, so the work does not grow with their number.

#include "blocks/expansions/experts.h"

#include <algorithm>

#include "base/dim.h"
#include "base/dtype.h"
#include "base/text.h"
#include "blocks/expansions/node_check.h"
#include "blocks/expansions/packed_matrix.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"
#include "ir/graph.h"

namespace onnxgrad {
namespace {

// One of the two products of all experts. Each tensor has the experts along its first axis.
struct Layer {
  Value weight;  // [experts, outputs, inputs], or with the inputs packed into bytes.
  Value bias;
  Value scales;  // Empty for a weight of floats.
  Value zero_points;
};

bool IsGated(const NodeView& n) { return n.String("activation_type") == "swiglu"; }

int64_t Bits(const NodeView& n) { return n.Int("expert_weight_bits", 4); }

int64_t OutputsOf(const Layer& layer) { return layer.weight.dim(1).constant().value_or(0); }

int64_t InputsOf(const NodeView& n, const Layer& layer) {
  const int64_t stored = layer.weight.dim(2).constant().value_or(0);
  return layer.scales ? stored * 8 / Bits(n) : stored;
}

// Without blocks, each output has one scale.
int64_t BlockSize(const NodeView& n, const Layer& layer) {
  return n.Int("block_size") > 0 ? n.Int("block_size") : InputsOf(n, layer);
}

void CheckAttributes(const NodeView& n, std::vector<std::string> others, NodeCheck& check) {
  others.insert(others.end(), {"k", "activation_type", "activation_alpha", "activation_beta",
                               "normalize_routing_weights", "swiglu_fusion", "swiglu_limit",
                               "swiglu_limit_after_activation", "use_sparse_mixer"});
  check.OnlyAttributes(others)
      .Unset({"use_sparse_mixer", "swiglu_limit_after_activation"})
      .Positive("k", 1)
      .OneOf("activation_type", {"swiglu", "relu", "gelu", "silu", "identity"})
      .That(n.Int("swiglu_fusion") == (IsGated(n) ? 1 : 0),
            "its attribute 'swiglu_fusion' must be 1 for 'swiglu', and else 0");
}

void CheckShapes(const NodeView& n, const Layer& first, const Layer& second, NodeCheck& check) {
  constexpr int64_t kMostExperts = 1024;
  const int64_t experts = first.weight.dim(0).constant().value_or(0);
  const int64_t width = OutputsOf(second);
  const int64_t inner = InputsOf(n, second);
  check
      .That(std::min({experts, width, inner}) > 0 && second.weight.dim(0).Is(experts) &&
                InputsOf(n, first) == width && OutputsOf(first) == inner * (IsGated(n) ? 2 : 1) &&
                !Differ(n.x().dim(-1), width),
            Text("its weights ", Describe(first.weight), " and ", Describe(second.weight),
                 " must have fixed shapes [experts, outputs, inputs] that fit its input. Export "
                 "the model for the CPU"))
      .That(experts <= kMostExperts, Text("it has more than ", kMostExperts, " experts"))
      .That(n.Int("k", 1) <= experts, "its attribute 'k' exceeds the number of experts")
      .HasShape(n.x(1), {n.x(1).dim(0), experts});
  for (const Layer& layer : {first, second}) {
    const int64_t outputs = OutputsOf(layer);
    check.HasShape(layer.bias, {experts, outputs});
    if (!layer.scales || check.failed()) continue;
    const int64_t blocks = InputsOf(n, layer) / BlockSize(n, layer);
    check.That(layer.weight.dtype() == DType::kUint8, "its weights must be uint8")
        .That(InputsOf(n, layer) % BlockSize(n, layer) == 0,
              "its attribute 'block_size' must divide the inputs of both products")
        .HasShape(layer.scales, n.Int("block_size") > 0 ? Shape{experts, outputs, blocks}
                                                        : Shape{experts, outputs})
        .That(!layer.zero_points ||
                  (n.Int("block_size") > 0 && layer.zero_points.dtype() == DType::kUint8),
              "its zero points are supported only as uint8, and with a 'block_size'")
        .HasShape(layer.zero_points, {experts, outputs, (blocks * Bits(n) + 7) / 8});
  }
}

// By one Split, whose gradient is one Concat.
Values Unstack(Value x, int64_t axis) {
  const int64_t count = x.dim(axis).constant().value_or(0);
  Values parts = x.builder().Op("Split", {x, Ints(count, 1)}, {{"axis", axis}}, count);
  for (Value& part : parts) part = Squeeze(part, {axis});
  return parts;
}

// Applies each expert's product to its own rows.
Values Products(const NodeView& n, const Layer& layer, Values rows) {
  const Values matrices = layer.scales ? Values() : Unstack(layer.weight, 0);
  const Values biases = layer.bias ? Unstack(layer.bias, 0) : Values();
  for (size_t expert = 0; expert < rows.size(); ++expert) {
    Value& x = rows[expert];
    if (layer.scales) {
      x = n.builder().CustomOp(kInternalDomain, "PackedExpertProduct",
                               {x, layer.weight, layer.scales, layer.zero_points},
                               {{"expert", expert},
                                {"K", InputsOf(n, layer)},
                                {"N", OutputsOf(layer)},
                                {"bits", Bits(n)},
                                {"block_size", BlockSize(n, layer)}},
                               {TensorType(x.dtype(), Shape{x.dim(0), OutputsOf(layer)})})[0];
    } else {
      x = Op("Gemm", {x, matrices[expert]}, {{"transB", 1}});
    }
    if (layer.bias) x = x + biases[expert];
  }
  return rows;
}

Value Activate(const NodeView& n, Value x) {
  const std::string kind = n.String("activation_type", "relu");
  if (kind == "identity") return x;
  if (kind == "relu") return Op("Relu", {x});
  if (kind == "gelu") return Op("Gelu", {x}, {{"approximate", "tanh"}});
  if (kind == "silu") return x * Sigmoid(x);
  Value gate = Slice(x, 1, 0, SizeOf(x, 1), 2);
  Value linear = Slice(x, 1, 1, SizeOf(x, 1), 2);
  if (n.has("swiglu_limit")) {
    const double limit = n.Float("swiglu_limit");
    gate = Min(gate, limit);
    linear = Max(Min(linear, limit), -limit);
  }
  return gate * Sigmoid(gate * n.Float("activation_alpha", 1)) *
         (linear + n.Float("activation_beta"));
}

Value Mix(const NodeView& n, const Layer& first, const Layer& second) {
  const Builder builder = n.builder();
  const Value x = Rows(n.x());
  const Value scores = Widen(n.x(1));  // They are logits, though their name is router_probs.
  const Values top = builder.Op("TopK", {scores, Ints{n.Int("k", 1)}}, {}, 2);
  const Value choices = top[1];
  const Value shares =
      n.Int("normalize_routing_weights") != 0
          ? Op("Softmax", {top[0]})
          : Op("GatherElements", {Op("Softmax", {scores}), choices}, {{"axis", 1}});

  // [experts, tokens]. Each expert also computes the first token, so that no tensor is empty.
  const Value tokens = Iota(SizeOf(scores, 0));
  const Value is_chosen = Equal(AlongAxis(Iota(SizeOf(first.weight, 0)), 0, 3), choices);
  const Value computes =
      (ReduceSum(Indicator(is_chosen, DType::kFloat32), {2}, false) > 0) | Equal(tokens, 0);
  Values rows;
  for (const Value of_expert : Unstack(computes, 0))
    rows.push_back(Gather(x, Squeeze(Op("NonZero", {of_expert}), {0})));
  rows = Products(n, first, std::move(rows));
  for (Value& hidden : rows) hidden = Activate(n, hidden);
  const Value results = Concat(Products(n, second, std::move(rows)), 0);

  const Value places =
      Op("CumSum", {Flat(Indicator(computes, DType::kInt64)), builder.Index(0)}) - 1;
  const Value of_choices = Gather(places, choices * SizeOf(scores, 0) + Unsqueeze(tokens, {1}));
  const Value mixed =
      ReduceSum(Widen(Gather(results, of_choices)) * Unsqueeze(shares, {2}), {1}, false);
  return ReshapeLike(Cast(mixed, x.dtype()), n.x());
}

Values CheckAndMix(const NodeView& n, const Layer& first, const Layer& second, NodeCheck& check) {
  if (!check.failed()) CheckShapes(n, first, second, check);
  return check.failed() ? check.Refusal() : Values{Mix(n, first, second)};
}

Values ExpandMoe(const NodeView& n) {
  NodeCheck check(n);
  check.That(!n.x(6) && !n.x(7), "its input fc3_experts_weights is not supported")
      .Inputs(3, {{"input", {2, 3}},
                  {"router_probs", {2}},
                  {"fc1_experts_weights", {3}},
                  {"fc1_experts_bias", {2}},
                  {"fc2_experts_weights", {3}},
                  {"fc2_experts_bias", {2}}})
      .That(static_cast<bool>(n.x(4)), "its input fc2_experts_weights is missing");
  CheckAttributes(n, {}, check);
  return CheckAndMix(n, {.weight = n.x(2), .bias = n.x(3)}, {.weight = n.x(4), .bias = n.x(5)},
                     check);
}

Values ExpandQuantizedMoe(const NodeView& n) {
  NodeCheck check(n);
  check.OneOf("quant_type", {"int"})
      .That(!n.x(8) && !n.x(9) && !n.x(10) && !n.x(13),
            "its input fc3_experts_weights is not supported")
      .That(!n.x(14), "its input router_weights is not supported")
      .Inputs(4, {{"input", {2, 3}},
                  {"router_probs", {2}},
                  {"fc1_experts_weights", {3}},
                  {"fc1_scales", {2, 3}},
                  {"fc1_experts_bias", {2}},
                  {"fc2_experts_weights", {3}},
                  {"fc2_scales", {2, 3}},
                  {"fc2_experts_bias", {2}},
                  {"fc3_experts_weights", {}},
                  {"fc3_scales", {}},
                  {"fc3_experts_bias", {}},
                  {"fc1_zero_points", {}},
                  {"fc2_zero_points", {}}})
      .That(n.x(5) && n.x(6), "it needs the inputs fc2_experts_weights and fc2_scales")
      .That(Bits(n) == 2 || Bits(n) == 4 || Bits(n) == 8,
            "its attribute 'expert_weight_bits' must be 2, 4 or 8")
      .That(n.Int("weights_prepacked") <= 0,
            "its attribute 'weights_prepacked' asks for a GPU's layout. Export the model for the "
            "CPU")
      .That(n.Int("normalize_routing_weights") != 0,
            "its attribute 'normalize_routing_weights' is supported only as 1, since onnxruntime's "
            "CPU kernel normalizes in spite of a 0");
  CheckAttributes(
      n, {"expert_weight_bits", "block_size", "quant_type", "weights_prepacked", "accuracy_level"},
      check);
  return CheckAndMix(
      n, {.weight = n.x(2), .bias = n.x(4), .scales = n.x(3), .zero_points = n.x(11)},
      {.weight = n.x(5), .bias = n.x(7), .scales = n.x(6), .zero_points = n.x(12)}, check);
}

}  // namespace

void AddExpertExpansions(Expansions& table) {
  table[{kMicrosoftDomain, "MoE"}] = ExpandMoe;
  table[{kMicrosoftDomain, "QMoE"}] = ExpandQuantizedMoe;
  // A MatMulNBits with the weight of one expert.
  table[{kInternalDomain, "PackedExpertProduct"}] = [](const NodeView& n) {
    return Values{PackedProduct(n)};
  };
}

}  // namespace onnxgrad
