// The activations, products and normalizations that onnxruntime's optimizers fuse.

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "blocks/expansions/activation.h"
#include "blocks/expansions/expansions.h"
#include "blocks/expansions/node_check.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"
#include "ir/graph.h"

namespace onnxgrad {
namespace {

constexpr double kFusedNormEpsilon = 1e-12;

Values Gelu(const NodeView& n) {
  NodeCheck check(n);
  if (check.Inputs(1, {{"X", {}}}).OnlyAttributes({}).failed()) return check.Refusal();
  return {Op("Gelu", {n.x()})};
}

Values BiasGelu(const NodeView& n) {
  NodeCheck check(n);
  if (check.Inputs(2, {{"A", {}}, {"B", {1}}}).OnlyAttributes({}).failed()) return check.Refusal();
  return {Op("Gelu", {n.x() + n.x(1)})};
}

Values FastGelu(const NodeView& n) {
  NodeCheck check(n);
  check.Inputs(1, {{"X", {}}, {"bias", {1}}}).OnlyAttributes({});
  if (check.failed()) return check.Refusal();
  return {Op("Gelu", {n.x(1) ? n.x() + n.x(1) : n.x()}, {{"approximate", "tanh"}})};
}

Values QuickGelu(const NodeView& n) {
  NodeCheck check(n);
  if (check.Inputs(1, {{"X", {}}}).OnlyAttributes({"alpha"}).failed()) return check.Refusal();
  return {n.x() * Sigmoid(n.x() * n.Float("alpha", 1.702))};
}

Values FusedMatMul(const NodeView& n) {
  NodeCheck check(n);
  check.Inputs(2, {{"A", {}}, {"B", {}}})
      .OnlyAttributes({"alpha", "transA", "transB", "transBatchA", "transBatchB"});
  if (check.failed()) return check.Refusal();
  const auto operand = [&](Value x, const std::string& name) {
    if (n.Int("transBatch" + name) != 0) {
      if (check.That(x.rank() >= 3, "transBatch needs operands of rank 3 or more").failed())
        return x;
      x = MoveAxis(x, 0, x.rank() - 2);
    }
    return n.Int("trans" + name) != 0 && x.rank() >= 2 ? SwapLastAxes(x) : x;
  };
  const Value a = operand(n.x(0), "A");
  const Value b = operand(n.x(1), "B");
  if (check.failed()) return check.Refusal();
  const double alpha = n.Float("alpha", 1);
  // The kernel scales before it rounds, so a float16 product may be out of range until then.
  return {alpha == 1 ? MatMul(a, b) : Cast(MatMul(Widen(a), Widen(b)) * alpha, a.dtype())};
}

// The attributes of the operator into which an activation was fused.
Attributes WithoutActivation(Attributes attributes) {
  std::erase_if(attributes,
                [](const auto& entry) { return entry.first.starts_with("activation"); });
  return attributes;
}

Activation FusedActivation(const NodeView& n, const ActivationParameters& parameters,
                           NodeCheck& check) {
  const std::string name = n.String("activation");
  if (name.empty()) return [](Value x) { return x; };
  return FindActivation(name, parameters, check);
}

Values FusedGemm(const NodeView& n) {
  NodeCheck check(n);
  check.Inputs(2, {{"A", {2}}, {"B", {2}}, {"C", {}}})
      .OnlyAttributes({"alpha", "beta", "transA", "transB", "activation", "activation_alpha",
                       "activation_beta", "activation_gamma"});
  const auto parameter = [&n](size_t index) -> std::optional<double> {
    const char* second = n.String("activation") == "Selu" ? "activation_gamma" : "activation_beta";
    const char* name = index == 0 ? "activation_alpha" : second;
    return n.has(name) ? std::optional(n.Float(name)) : std::nullopt;
  };
  const Activation activate = FusedActivation(n, parameter, check);
  if (check.failed()) return check.Refusal();
  return {activate(Op("Gemm", {n.x(0), n.x(1), n.x(2)}, WithoutActivation(n.attributes())))};
}

Values FusedConv(const NodeView& n) {
  NodeCheck check(n);
  check.Inputs(2, {{"X", {}}, {"W", {}}, {"B", {1}}, {"Z", {}}})
      .OnlyAttributes({"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides",
                       "activation", "activation_params"});
  const std::vector<float> parameters = n.FloatList("activation_params");
  const auto parameter = [&parameters](size_t index) {
    return index < parameters.size() ? std::optional<double>(parameters[index]) : std::nullopt;
  };
  const Activation activate = FusedActivation(n, parameter, check);
  if (check.failed()) return check.Refusal();
  const Value y = Op("Conv", {n.x(0), n.x(1), n.x(2)}, WithoutActivation(n.attributes()));
  return {activate(n.x(3) ? y + n.x(3) : y)};
}

// `beta` is only for the centered one. The result has the type of `x`.
Value NormalizeLastAxis(const NodeView& n, Value x, Value gamma, Value beta, bool centered) {
  const Attributes attributes = {{"epsilon", n.Float("epsilon", kFusedNormEpsilon)}};
  return centered ? Op("LayerNormalization", {x, gamma, beta}, attributes)
                  : Op("RMSNormalization", {x, gamma}, attributes);
}

Values SkipNormalization(const NodeView& n, bool centered) {
  std::vector<NodeCheck::Input> inputs = {{"input", {2, 3}}, {"skip", {2, 3}}, {"gamma", {1}}};
  if (centered) inputs.push_back({"beta", {1}});
  inputs.push_back({"bias", {1}});
  NodeCheck check(n);
  if (check.Inputs(3, inputs).OnlyAttributes({"epsilon"}).failed()) return check.Refusal();

  Value sum = n.x(0) + n.x(1);
  if (const Value bias = n.x(inputs.size() - 1)) sum = sum + bias;
  Values outputs = {NormalizeLastAxis(n, sum, n.x(2), n.x(3), centered), Value(), Value(), sum};
  if (n.y(1) || n.y(2)) {
    const Normalized statistics =
        Normalize(sum, {sum.axis(-1)}, n.Float("epsilon", kFusedNormEpsilon), centered);
    outputs[2] = Cast(statistics.inverse_deviation, DType::kFloat32);
    outputs[1] = centered ? Cast(statistics.mean, DType::kFloat32) : ZerosLike(outputs[2]);
  }
  return outputs;
}

Values SimplifiedLayerNormalization(const NodeView& n) {
  NodeCheck check(n);
  check.Inputs(2, {{"X", {}}, {"scale", {}}}).OnlyAttributes({"axis", "epsilon", "stash_type"});
  const int64_t stash_type = n.Int("stash_type", 1);
  check.That(std::in_range<int32_t>(stash_type) && IsFloat(static_cast<DType>(stash_type)),
             "its stash_type must be a type of floats");
  if (check.failed()) return check.Refusal();

  const double epsilon = n.Float("epsilon", 1e-5);
  const int64_t axis = n.Int("axis", -1);
  const Value scale = n.x(1);
  const Value x = n.x().dtype() == scale.dtype() ? n.x() : Widen(n.x());
  const Value y =
      Op("RMSNormalization", {x, Cast(scale, x.dtype())}, {{"axis", axis}, {"epsilon", epsilon}});
  Values outputs = {Cast(y, scale.dtype())};
  if (n.y(1)) {
    const Normalized statistics = Normalize(x, AxisRange(x.axis(axis), x.rank()), epsilon, false);
    outputs.push_back(Cast(statistics.inverse_deviation, static_cast<DType>(stash_type)));
  }
  return outputs;
}

Values EmbedLayerNormalization(const NodeView& n) {
  const Value words = n.x(0);
  const Value segments = n.x(1);
  const Value segment_table = n.x(4);
  const Value mask = n.x(7);
  NodeCheck check(n);
  check
      .Inputs(1, {{"input_ids", {2}},
                  {"segment_ids", {2}},
                  {"word_embedding", {2}},
                  {"position_embedding", {2}},
                  {"segment_embedding", {2}},
                  {"gamma", {1}},
                  {"beta", {1}},
                  {"mask", {2}},
                  {"position_ids", {2}}})
      .OnlyAttributes({"epsilon", "mask_index_type"})
      .That(n.x(2) && n.x(3) && n.x(5) && n.x(6),
            "it needs the inputs word_embedding, position_embedding, gamma and beta")
      .That(!segments == !segment_table,
            "it needs both segment_ids and segment_embedding, or none");
  if (check.failed()) return check.Refusal();

  const Value positions = n.x(8) ? n.x(8) : Iota(SizeOf(words, 1));
  Value sum = Gather(n.x(2), words) + Gather(n.x(3), positions);
  if (segments) sum = sum + Gather(segment_table, segments);
  const Value lengths = mask ? ReduceSum(Indicator(Equal(mask, 1), DType::kInt32), {1}, false)
                             : Full(n.builder(), {SizeOf(words, 0)}, 0, DType::kInt32);
  return {NormalizeLastAxis(n, sum, n.x(5), n.x(6), true), lengths, sum};
}

Values CausalConvWithState(const NodeView& n) {
  NodeCheck check(n);
  check.Unset({"state_window", "channels_last"})
      .Inputs(2, {{"input", {3}}, {"weight", {3}}, {"bias", {1}}, {"past_state", {3}}})
      .OnlyAttributes({"activation", "channels_last", "dilation", "ndim", "state_window"})
      .OneOf("activation", {"none", "silu", "swish"})
      .Positive("dilation", 1)
      .That(n.Int("ndim", 1) == 1, "its attribute 'ndim' is supported only as 1");
  if (check.failed()) return check.Refusal();
  const Value x = n.x();
  const int64_t channels = n.x(1).dim(0).constant().value_or(0);
  const int64_t taps = n.x(1).dim(2).constant().value_or(0);
  const int64_t dilation = n.Int("dilation", 1);
  const int64_t carried = (taps - 1) * dilation;
  check.That(channels > 0 && taps > 0, "its weight must have a fixed shape")
      .HasShape(n.x(1), {x.dim(1), 1, taps})
      .HasShape(n.x(3), {x.dim(0), channels, carried});
  if (check.failed()) return check.Refusal();

  const Value past = n.x(3) ? n.x(3) : Full(n.builder(), {ShapeOf(x, 0, 2), carried}, 0, x.dtype());
  const Value all = Concat({past, x}, 2);
  const Value y =
      Op("Conv", {all, n.x(1), n.x(2)}, {{"group", channels}, {"dilations", Ints{dilation}}});
  return {n.String("activation", "none") == "none" ? y : y * Sigmoid(y),
          Slice(all, 2, SizeOf(x, 2), SizeOf(all, 2))};
}

}  // namespace

void AddFusedExpansions(Expansions& table) {
  table[{kMicrosoftDomain, "Gelu"}] = Gelu;
  table[{kMicrosoftDomain, "BiasGelu"}] = BiasGelu;
  table[{kMicrosoftDomain, "FastGelu"}] = FastGelu;
  table[{kMicrosoftDomain, "QuickGelu"}] = QuickGelu;
  table[{kMicrosoftDomain, "FusedMatMul"}] = FusedMatMul;
  table[{kMicrosoftDomain, "FusedGemm"}] = FusedGemm;
  table[{kMicrosoftDomain, "FusedConv"}] = FusedConv;
  table[{kMicrosoftDomain, "CausalConvWithState"}] = CausalConvWithState;
  table[{kMicrosoftDomain, "SkipLayerNormalization"}] = [](const NodeView& n) {
    return SkipNormalization(n, true);
  };
  table[{kMicrosoftDomain, "SkipSimplifiedLayerNormalization"}] = [](const NodeView& n) {
    return SkipNormalization(n, false);
  };
  table[{kMicrosoftDomain, "EmbedLayerNormalization"}] = EmbedLayerNormalization;
  // onnxruntime registers this one in ONNX's own domain.
  table[{"", "SimplifiedLayerNormalization"}] = SimplifiedLayerNormalization;
}

}  // namespace onnxgrad
