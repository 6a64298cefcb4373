#include "passes/repeatable_randomness.h"

#include <algorithm>
#include <numbers>

#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "ir/rewrite.h"
#include "onnxgrad/runtime.h"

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

Value DrawnSeed(Arena& arena) {
  const Value draw = Builder(&arena).Op("RandomUniform", {}, {{"shape", Ints{1}}})[0];
  return Hash(Cast(AsScalar(draw) * kFloatSteps, DType::kInt64));
}

bool CanBeHashed(const Node& node) { return IsRandom(node) && !node.Is("Multinomial"); }

class Draws {
 public:
  Draws(Arena& arena, Value seed) : arena_(arena), seed_(seed) {}

  Values Replace(const Node& node) {
    const NodeView n = View(node);
    const Value shape = n.x() ? ShapeOf(n.x()) : n.builder().List(n.IntList("shape"));
    const bool has_rows = node.Is("Dropout") && n.x().has_rank() && n.x().rank() > 1;
    const Value uniform = has_rows ? CoarseUniform(n.x()) : Uniform(shape);
    if (node.Is("Dropout")) {
      const Value given =
          n.x(1) ? Cast(n.x(1), DType::kFloat32) : n.builder().Scalar(0.5, DType::kFloat32);
      const Value ratio = Where(n.x(2), given, 0);
      const Value mask = uniform >= ratio;
      return {Where(mask, n.x() / Cast(1 - ratio, n.x().dtype()), 0), mask};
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
    return {Cast(result, n.y().dtype())};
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

  // Hashing each element of an activation would take longer than its layer. So this hashes the rows
  // and the columns, and combines them as (a * b + c + d) mod 4093, which float32 computes exactly.
  Value CoarseUniform(Value like) {
    constexpr double kPrime = 4093;
    const auto residues = [&](Value shape) { return Op("Floor", {Uniform(shape) * kPrime}); };
    const Value rows = JoinSizes(like.builder(), {ShapeOf(like, 0, like.rank() - 1), 1});
    const Value columns = SizeOf(like, -1);
    const Value row_factors = residues(rows);
    const Value column_factors = residues(columns);
    const Value row_terms = residues(rows);
    const Value sum = row_factors * column_factors + row_terms + residues(columns);
    return (sum - Op("Floor", {sum / kPrime}) * kPrime) / kPrime;
  }

  Arena& arena_;
  Value seed_;
  int64_t streams_ = 0;
};

}  // namespace

Values MakeRandomnessRepeatable(Arena& arena, const Values& roots) {
  const auto needs_it = [](const Node* node) {
    return node->scope != nullptr && CanBeHashed(*node);
  };
  if (std::ranges::none_of(AllNodes(roots), needs_it)) return roots;
  Draws draws(arena, DrawnSeed(arena));
  const auto hook = [&](const Node& node, const Node&) {
    return needs_it(&node) ? std::optional(draws.Replace(node)) : std::nullopt;
  };
  return Rewriter(arena, hook).Run(roots);
}

Values SeedRandomness(Arena& arena, const Values& roots) {
  const auto needs_it = [](const Node* node) {
    return node->scope == nullptr && CanBeHashed(*node);
  };
  if (std::ranges::none_of(TopologicalOrder(roots, nullptr), needs_it)) return roots;
  const Arena::Origin origin(arena, "noise", [] { return std::string("the noise"); });
  const Value key = arena.NewWeight(MakeTensor(DType::kInt64, {2}, {{-1}, {0}}), kNoiseInput);
  key.def()->contents.reset();
  const Value given = Gather(key, key.builder().Index(0));
  const Value step = Gather(key, key.builder().Index(1));
  const Value drawn = DrawnSeed(arena);
  Draws draws(arena, Where(given < 0, drawn, Hash(Hash(given) + step)));
  const auto hook = [&](const Node& node, const Node&) -> std::optional<Values> {
    if (!needs_it(&node)) return std::nullopt;
    Values outputs = draws.Replace(node);
    outputs.resize(node.outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i)
      outputs[i] = WithShape(outputs[i], node.outputs[i].type().shape);
    return outputs;
  };
  return Rewriter(arena, hook).Run(roots);
}

}  // namespace onnxgrad
