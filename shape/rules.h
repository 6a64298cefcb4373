// What a shape rule works with.

#ifndef ONNXGRAD_SHAPE_RULES_H_
#define ONNXGRAD_SHAPE_RULES_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/graph.h"

namespace onnxgrad {

// A dim of a value.
struct Place {
  Value value;
  int64_t axis = 0;
};

class Inference : public NodeView {
 public:
  Inference(Arena& arena, const Node& node, size_t output_count);

  // Each starts as a tensor of the first input's element type and of unknown rank.
  Type& out(size_t index = 0) { return types_[index]; }
  std::vector<Type>& types() { return types_; }

  void Fail(const std::string& message) { builder().Fail(message); }
  bool failed() const;
  const ShapeOptions& options() const;

  // Whether these leading inputs all have a known rank, of at least `least`; a lower one is a
  // fault.
  bool HasRanks(size_t count, int64_t least = 0);

  // The elements of an integer input, as far as they are known. Nothing if even their count is not.
  std::optional<Shape> Elements(size_t index) const;

  // Normalizes axes; out of range or repeated ones are a fault, and are left out.
  Ints Axes(const Ints& axes, int64_t rank);

  // The size of two dims that must be equal.
  Dim Match(const Place& a, const Place& b);

  // The broadcast of the values' shapes, without their last `skipped` axes.
  std::optional<Shape> Broadcast(const Values& values, int64_t skipped = 0);

  // Checks that `operand` broadcasts to `shape` without enlarging it.
  void RequireBroadcastsTo(Value operand, const Shape& shape);

 private:
  void Conflict(const Place& a, const Place& b, const char* requirement);

  std::vector<Type> types_;
  size_t faults_before_;
};

using ShapeRule = void (*)(Inference& n);
using ShapeRules = absl::flat_hash_map<std::string, ShapeRule>;

void AddMathShapes(ShapeRules& rules);
void AddLayoutShapes(ShapeRules& rules);
void AddWindowShapes(ShapeRules& rules);
void AddControlFlowShapes(ShapeRules& rules);
void AddMlShapes(ShapeRules& rules);  // For the domain ai.onnx.ml.

// ONNX's own inference, for operators without a rule.
void InferWithOnnx(Inference& n);

// The elements that a Slice takes from an axis.
struct SliceExtent {
  Dim start;
  Dim count;
};
SliceExtent SliceAxis(const Dim& size, const Dim& start, const Dim& end, int64_t step,
                      int64_t int_max);

}  // namespace onnxgrad

#endif  // ONNXGRAD_SHAPE_RULES_H_
