#include "passes/repeatable_randomness.h"

#include <algorithm>
#include <numbers>

#include "blocks/indexing.h"
#include "ir/rewrite.h"

namespace onnxgrad {
namespace {

constexpr double kFloatSteps = 1 << 24;  // As many as float32 tells apart in [0, 1).

// Mixes the low 32 bits. The products stay well within int64.
Value Hash(Value x) {
  constexpr int64_t kLowBits = 0xFFFFFFFF;
  constexpr int64_t kMultiplier = 0x45D9F3B;
  const auto fold = [](Value v) { return Op("BitwiseXor", {v, v / (1 << 16)}); };
  x = Op("BitwiseAnd", {x, kLowBits});
  for (int round = 0; round < 2; ++round) x = Op("BitwiseAnd", {fold(x) * kMultiplier, kLowBits});
  return fold(x);
}

class Draws {
 public:
  explicit Draws(Arena& arena) : arena_(arena) {
    const Value draw = Builder(&arena).Op("RandomUniform", {}, {{"shape", Ints{1}}})[0];
    seed_ = Hash(Cast(AsScalar(draw) * kFloatSteps, DType::kInt64));
  }

  std::optional<Values> Replace(const Node& node) {
    if (node.scope == nullptr || !IsRandom(node) || node.Is("Multinomial")) return std::nullopt;
    const NodeView n = View(node);
    const Value shape = n.x() ? ShapeOf(n.x()) : n.builder().List(n.IntList("shape"));
    const Value uniform = Uniform(shape);
    if (node.Is("Dropout")) {
      const Value given =
          n.x(1) ? Cast(n.x(1), DType::kFloat32) : n.builder().Scalar(0.5, DType::kFloat32);
      const Value ratio = Where(n.x(2), given, 0);
      const Value mask = uniform >= ratio;
      return Values{Where(mask, n.x() / Cast(1 - ratio, n.x().dtype()), 0), mask};
    }
    Value result;
    if (node.Is("Bernoulli")) {
      result = uniform < Cast(n.x(), DType::kFloat32);
    } else if (node.op_type.starts_with("RandomUniform")) {
      result = uniform * (n.Float("high", 1) - n.Float("low")) + n.Float("low");
    } else {
      const Value angle = Uniform(shape) * (2 * std::numbers::pi);  // Box and Muller's transform.
      result =
          Sqrt(Log(1 - uniform) * -2) * Op("Cos", {angle}) * n.Float("scale", 1) + n.Float("mean");
    }
    return Values{Cast(result, n.y().dtype())};
  }

 private:
  Value Uniform(Value shape) {
    Value key = Hash(seed_ + streams_++);
    for (const Graph* graph = arena_.scope(); graph != nullptr; graph = graph->parent) {
      if (graph->is_loop_body) key = Hash(key + AsScalar(graph->inputs[0]));
    }
    const Value positions = Reshape(Iota(Op("ReduceProd", {shape})), {shape});
    return Cast(Hash(Hash(positions) + key) / 256, DType::kFloat32) / kFloatSteps;
  }

  Arena& arena_;
  Value seed_;
  int64_t streams_ = 0;
};

}  // namespace

Values MakeRandomnessRepeatable(Arena& arena, const Values& roots) {
  const auto needs_it = [](const Node* node) { return node->scope != nullptr && IsRandom(*node); };
  if (std::ranges::none_of(AllNodes(roots), needs_it)) return roots;
  Draws draws(arena);
  return Rewriter(arena, [&](const Node& node, const Node&) { return draws.Replace(node); })
      .Run(roots);
}

}  // namespace onnxgrad
