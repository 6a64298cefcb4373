#include "autograd/composites/recognize.h"

#include <algorithm>

#include "autograd/composites/matchers.h"
#include "base/dim.h"
#include "blocks/kernels.h"
#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

// A softmax whose rows are zeroed where they are masked whole, as attention is written: by
// Where(IsNaN(s), 0, s), or by a condition for each row. Step by step, the NaN in s would reach the
// gradient.
Value MatchSafeSoftmax(const Node& node) {
  if (!node.Is("Where")) return {};
  const NodeView n = View(node);
  const bool zeroes_if_true = n.x(1).constant_scalar() == 0;
  if (!zeroes_if_true && n.x(2).constant_scalar() != 0) return {};
  const Value kept = SkipCopies(n.x(zeroes_if_true ? 2 : 1));
  const Node* cast = ProducerIf(kept, "Cast");
  const Node* softmax = ProducerIf(cast != nullptr ? SkipCopies(cast->inputs[0]) : kept, "Softmax");
  if (softmax == nullptr || !IsFloat(kept.dtype()) || !kept.has_rank() || !n.x().has_rank() ||
      !SameShape(n.y().type().shape, kept.type().shape)) {
    return {};
  }
  Operands inputs = {softmax->inputs[0]};
  const Node* test = ProducerIf(n.x(), "IsNaN");
  if (test == nullptr || !zeroes_if_true || !Identical(SkipCopies(test->inputs[0]), kept)) {
    const int64_t from_end = kept.axis(View(*softmax).Int("axis", -1)) - kept.rank();
    if (from_end >= -n.x().rank() && !n.x().dim(from_end).Is(1)) return {};
    inputs.emplace_back(zeroes_if_true ? n.x() : Not(n.x()));
  }
  return Cast(n.builder().CustomOp(kInternalDomain, "SafeSoftmax", inputs, softmax->attributes,
                                   {softmax->outputs[0].type()})[0],
              kept.dtype());
}

// One log-probability out of each row: the heart of every cross-entropy. Step by step, its
// gradient would start from a tensor of zeros with the size of the scores.
Value MatchLogLikelihood(const Node& node) {
  const NodeView n = View(node);
  const Node* scores =
      node.Is("GatherElements") ? ProducerIf(SkipCopies(n.x()), "LogSoftmax") : nullptr;
  if (scores == nullptr || !n.x().has_rank()) return {};
  const int64_t axis = n.x().axis(n.Int("axis"));
  Shape one_per_row = n.x().shape();
  one_per_row[axis] = 1;
  if (axis != n.x().axis(View(*scores).Int("axis", -1)) ||
      !SameShape(n.x(1).type().shape, one_per_row))
    return {};
  return n.builder().CustomOp(kInternalDomain, "LogLikelihood", {scores->inputs[0], n.x(1)},
                              {{"axis", axis}}, {n.y().type()})[0];
}

// Step by step, the sigmoid of a score below about -17 rounds to 0.
Value MatchLogSigmoid(const Node& node) {
  const Node* sigmoid =
      node.Is("Log") ? ProducerIf(SkipCopies(node.inputs[0]), "Sigmoid") : nullptr;
  return sigmoid == nullptr ? Value() : -Op("Softplus", {-sigmoid->inputs[0]});
}

// Exporters leave a Dropout in place even if it drops nothing.
Value MatchIdleDropout(const Node& node) {
  return node.Is("Dropout") && View(node).x(1).constant_scalar() == 0 ? node.inputs[0] : Value();
}

struct Matcher {
  Value (*match)(const Node&);
  bool float32_only;                   // Another type would round its constants differently.
  std::vector<const char*> operators;  // Those whose rules it would pass over or bring in.
};

std::vector<Matcher> Matchers(const RecognizeOptions& options) {
  std::vector<Matcher> matchers = {
      {MatchIdleDropout, false, {"Dropout"}},
      {MatchLogSigmoid, true, {"Log", "Sigmoid", "Cast", "Identity"}},
      {MatchSafeSoftmax, false, {"Where", "Softmax"}},
      {MatchLogLikelihood, false, {"GatherElements", "LogSoftmax", "Cast", "Identity"}},
      {MatchActivation,
       true,
       {"Add", "Sum", "Mul", "Div", "Pow", "Sigmoid", "Erf", "Tanh", "Cast", "Identity", "Gelu",
        "Swish"}},
      {MatchNormalization,
       true,
       {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "ReduceMean", "Cast", "Identity",
        "LayerNormalization", "RMSNormalization"}}};
  std::erase_if(matchers, [&](const Matcher& matcher) {
    return std::ranges::any_of(matcher.operators, options.has_custom_rule);
  });
  return matchers;
}

// The vendor's form also gives the batch's mean and inverse deviation, for its gradient kernel.
std::optional<Values> WithBatchStatistics(const Node& node) {
  const NodeView n = View(node);
  const auto is_float32 = [](Value input) { return input.dtype() == DType::kFloat32; };
  if (!node.Is("BatchNormalization") || n.Int("training_mode") == 0 || !n.y(1) || !n.y(2) ||
      !n.x().has_rank() || n.x().rank() < 2 || !std::ranges::all_of(node.inputs, is_float32)) {
    return std::nullopt;
  }
  return Kernel("BatchNormInternal", {node.inputs.begin(), node.inputs.end()}, node.attributes,
                {n.y(), n.x(3), n.x(4), n.x(3), n.x(4)});
}

}  // namespace

Values RecognizeComposites(Arena& arena, const Values& roots, const RecognizeOptions& options,
                           size_t first_id) {
  const std::vector<Matcher> matchers = Matchers(options);
  const bool vendor_batch_norm =
      options.vendor_kernels && !options.has_custom_rule("BatchNormalization");
  const auto hook = [&](const Node& node, const Node&) -> std::optional<Values> {
    const Arena::Origin origin(node);
    for (const Matcher& matcher : matchers) {
      if (matcher.float32_only && node.outputs[0].dtype() != DType::kFloat32) continue;
      if (const Value composite = matcher.match(node)) return Values{composite};
    }
    return vendor_batch_norm ? WithBatchStatistics(node) : std::nullopt;
  };
  return Rewriter(arena, hook).Run(roots, first_id);
}

}  // namespace onnxgrad
