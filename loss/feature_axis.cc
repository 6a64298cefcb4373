#include "loss/feature_axis.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/dim.h"
#include "onnx_io/import.h"
#include "onnxgrad/blocks.h"

namespace onnxgrad {
namespace {

// Whether `x` is a weight, but for its type, its layout or a function such as a normalization.
bool IsStoredWeight(Value x) {
  while (Producer(x) != nullptr && x.def()->tensor == nullptr &&
         IsOneOf(Producer(x)->op_type,
                 {"Cast", "DequantizeLinear", "Div", "Expand", "Identity", "LpNormalization",
                  "QuantizeLinear", "Reshape", "Softmax", "Transpose", "Unsqueeze"}))
    x = Producer(x)->inputs[0];
  return x && x.def()->tensor != nullptr;
}

// The axes of its input that a Gather of one index or a reduction takes away.
std::optional<Ints> DroppedAxes(const NodeView& n) {
  if (!n.x() || !n.x().has_rank() || n.y().rank() >= n.x().rank()) return std::nullopt;
  std::optional<Ints> axes;
  if (n.op_type() == "Gather") axes = Ints{n.Int("axis")};
  if (n.op_type().starts_with("Reduce")) axes = n.x(1) ? n.x(1).constant_ints() : n.IntList("axes");
  if (!axes) return std::nullopt;
  for (int64_t& axis : *axes) axis = n.x().axis(axis);
  return axes;
}

// The axis of the result that only the weight has.
std::optional<int64_t> EinsumAxis(const NodeView& n) {
  std::string equation = n.String("equation");
  std::erase(equation, ' ');
  const size_t comma = equation.find(',');
  const size_t arrow = equation.find("->");
  if (n.inputs().size() != 2 || arrow == std::string::npos || comma > arrow ||
      IsStoredWeight(n.x(0)) == IsStoredWeight(n.x(1)))
    return std::nullopt;
  const std::string data = IsStoredWeight(n.x(1)) ? equation.substr(0, comma)
                                                  : equation.substr(comma + 1, arrow - comma - 1);
  const std::string result = equation.substr(arrow + 2);
  const size_t place = result.find_first_not_of(data);
  if (place == std::string::npos || place != result.find_last_not_of(data)) return std::nullopt;
  return result.find('.') < place ? n.y().rank() - (result.size() - place) : place;
}

class LayerSearch {
 public:
  std::optional<int64_t> AxisOf(Value x) {
    const Node* node = Producer(x);
    if (node == nullptr || !x.has_rank() || x.rank() < 2 || --steps_left_ < 0) return std::nullopt;
    const NodeView n = View(*node);
    const std::string& op = node->op_type;
    const int64_t last = x.rank() - 1;
    const int64_t channels = op.starts_with("Nhwc") || n.Int("channels_last") != 0 ? last : 1;
    if (absl::StrContains(op, "Conv")) return channels;
    if (op.ends_with("Pool") ||
        IsOneOf(op, {"BatchNormalization", "GroupNormalization", "InstanceNormalization"})) {
      // These also serve tokens, whose layers work along the last axis.
      if (AxisOf(n.x()).value_or(channels) != channels) return std::nullopt;
      return channels;
    }
    // Before GroupNormalization had an operator, it was written so.
    if (op == "Reshape" && ProducerIf(n.x(), "InstanceNormalization") != nullptr) return 1;
    if (op == "MatMul") return AxisOfProduct(n);
    if (absl::StrContains(op, "MatMul") || op.ends_with("Gemm"))
      return IsStoredWeight(n.x(0)) && !IsStoredWeight(n.x(1)) ? last - 1 : last;
    const bool is_norm = op.ends_with("LayerNormalization") || op == "RMSNormalization";
    if ((is_norm && x.axis(n.Int("axis", -1)) == last) || IsOneOf(op, {"LSTM", "GRU", "RNN"}) ||
        (op == "Gather" && IsStoredWeight(n.x()) && n.Int("axis") == 0 && HasMatrixRank(n.x())))
      return last;
    if (op == "Einsum") return EinsumAxis(n);
    if (op == "If") return AxisOf(Subgraph(*node, "else_branch").outputs[OutputIndex(x)]);
    if (IsOneOf(op, {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})) {
      const std::optional<int64_t> before = AxisOf(n.x());
      return before ? AxisAfter(n, *before) : std::nullopt;
    }
    if (const std::optional<Ints> dropped = DroppedAxes(n)) {
      const std::optional<int64_t> axis = AxisOf(n.x());
      if (!axis || std::ranges::count(*dropped, *axis) > 0) return std::nullopt;
      return *axis - std::ranges::count_if(*dropped, [&](int64_t other) { return other < *axis; });
    }
    // Any other operator that keeps the rank leaves the axes in their places.
    for (const Value input : node->inputs) {
      if (!input || !input.has_rank() || input.rank() != x.rank()) continue;
      const std::optional<int64_t> axis = AxisOf(input);
      if (axis && input.dim(*axis).Is(1) == x.dim(*axis).Is(1)) return axis;
      if (op == "Concat" && axis == x.axis(n.Int("axis"))) return axis;  // One head for each class.
    }
    return std::nullopt;
  }

 private:
  static bool HasMatrixRank(Value x) { return x.has_rank() && x.rank() > 1; }

  std::optional<int64_t> AxisOfProduct(const NodeView& n) {
    const Value left = n.x(0);
    const Value right = n.x(1);
    const int64_t last = n.y().rank() - 1;
    // A product with a vector leaves one number for each position, and no features.
    if (!HasMatrixRank(left) || !HasMatrixRank(right)) return std::nullopt;
    // A matrix that all examples share is a weight, however the model computes it.
    const auto is_weight = [last](Value x) {
      return IsStoredWeight(x) || (last > 1 && x.rank() == 2);
    };
    if (is_weight(right)) return last;
    const std::optional<int64_t> before = AxisOf(right);
    if (before == right.rank() - 1) {
      // Attention, or a graph's adjacency, mixes the positions and leaves the features.
      const bool may_be_layer = is_weight(left) && !Same(left.dim(-1), left.dim(-2));
      return may_be_layer ? std::nullopt : std::optional(last);
    }
    if (is_weight(left)) return last - 1;
    // Of two sets of features that are compared, either may stand for the classes.
    return before ? std::nullopt : std::optional(last);
  }

  int steps_left_ = 1000;
};

}  // namespace

std::optional<int64_t> AxisAfter(const NodeView& n, int64_t axis) {
  if (!n.x().has_rank() || !n.y().has_rank()) return std::nullopt;
  if (n.op_type() == "Transpose") {
    const Ints order = n.IntList("perm");
    return order.empty() ? n.x().rank() - 1 - axis : std::ranges::find(order, axis) - order.begin();
  }
  const Dim stride = Product(std::span(n.x().shape()).subspan(axis + 1));
  for (int64_t i = n.y().rank() - 1; i >= 0; --i) {
    if (Same(n.y().dim(i), n.x().dim(axis)) &&
        Same(Product(std::span(n.y().shape()).subspan(i + 1)), stride))
      return i;
  }
  return std::nullopt;
}

std::optional<int64_t> FeatureAxis(Value x) { return LayerSearch().AxisOf(x); }

std::optional<int64_t> ClassAxis(Value scores, const Shape& sizes) {
  if (scores.rank() < 3) return scores.rank() - 1;
  if (const std::optional<int64_t> axis = FeatureAxis(scores); axis > 0) return axis;
  Ints fixed;
  for (int64_t axis = 1; axis < std::ssize(sizes); ++axis) {
    if (sizes[axis].constant() > 1) fixed.push_back(axis);
  }
  return fixed.size() == 1 ? std::optional(fixed[0]) : std::nullopt;
}

absl::StatusOr<std::optional<int64_t>> FindClassAxis(std::string model, const std::string& scores,
                                                     const std::filesystem::path& data_directory) {
  std::optional<int64_t> axis;
  RETURN_IF_ERROR(Guarded([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const ModelFile::Ptr file,
                     ModelFile::ForAnnotation(std::move(model), data_directory));
    Arena arena;
    ASSIGN_OR_RETURN(const ImportedModel imported, ImportModel(arena, file, {}));
    const auto found = imported.values.find(scores);
    if (found != imported.values.end() && found->second && found->second.has_rank())
      axis = ClassAxis(found->second, found->second.shape());
    return absl::OkStatus();
  }));
  return axis;
}

}  // namespace onnxgrad
