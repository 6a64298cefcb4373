#include "onnx_io/lift.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "base/dtype.h"
#include "blocks/convolution.h"
#include "blocks/expansions/constants.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "ir/rewrite.h"
#include "onnx_io/expand.h"
#include "shape/einsum.h"

namespace onnxgrad {
namespace {

class Lifter {
 public:
  Lifter(Arena& arena, Node node, size_t output_count)
      : arena_(arena), node_(std::move(node)), n_(&arena, &node_), output_count_(output_count) {}

  Values Lift() {
    if (!node_.domain.empty()) {
      const Values outputs = Add();
      // Running statistics are looked for in the standard operator alone.
      const bool is_batch_norm =
          node_.domain == kMicrosoftDomain && node_.op_type == "BatchNormInternal";
      return is_batch_norm && !AnyPoisoned(outputs) ? ExpandNode(*Producer(outputs[0])) : outputs;
    }
    const size_t faults = arena_.faults().size();
    {
      const Arena::Origin origin(arena_, node_.name, [this] { return Describe(node_); });
      MoveAttributesToInputs();
      UpdateAttributes();
      if (node_.Is("Einsum")) BroadcastEinsumOperands();
      if (std::optional<Values> outputs = Respell()) return *std::move(outputs);
    }
    if (arena_.faults().size() > faults) return {arena_.Poison()};
    Values outputs = Add();
    const bool is_wide_gemm = node_.Is("Gemm") && n_.x().has_rank() && n_.x().rank() != 2;
    return is_wide_gemm && !AnyPoisoned(outputs) ? ExpandNode(*Producer(outputs[0])) : outputs;
  }

 private:
  Values Add() { return AddNode(arena_, node_, std::vector<Type>(output_count_)); }

  // A part of the node's respelling that stands for it, so that a custom rule serves it.
  Values StandIn(const std::string& op_type, Values inputs, Attributes attributes) {
    return AddNode(arena_,
                   {.op_type = op_type,
                    .inputs = std::move(inputs),
                    .attributes = std::move(attributes),
                    .name = node_.name,
                    .generated = node_.generated},
                   std::vector<Type>(output_count_));
  }

  bool Before(int opset, const char* op_type) const {
    return node_.opset < opset && node_.Is(op_type);
  }

  void SetInput(size_t index, Value value) {
    if (node_.inputs.size() <= index) node_.inputs.resize(index + 1);
    node_.inputs[index] = value;
  }

  void Move(const char* attribute, size_t index, Value value) {
    if (node_.attributes.erase(attribute) > 0) SetInput(index, value);
  }

  void MoveList(const char* attribute, size_t index) {
    Move(attribute, index, n_.builder().List(n_.IntList(attribute)));
  }

  void MoveNumber(const char* attribute, size_t index, DType dtype) {
    if (n_.has(attribute)) Move(attribute, index, n_.builder().Scalar(n_.Float(attribute), dtype));
  }

  void MoveAttributesToInputs() {
    if ((node_.op_type.starts_with("Reduce") && node_.opset < 18) || Before(13, "Squeeze") ||
        Before(13, "Unsqueeze")) {
      if (n_.IntList("axes").empty()) node_.attributes.erase("axes");
      MoveList("axes", 1);
    } else if (Before(13, "Split")) {
      MoveList("split", 1);
    } else if (Before(10, "Slice")) {
      MoveList("starts", 1);
      MoveList("ends", 2);
      MoveList("axes", 3);
    } else if (Before(11, "Pad")) {
      MoveList("pads", 1);
      MoveNumber("value", 2, n_.x().dtype());
    } else if (Before(11, "Clip")) {
      MoveNumber("min", 1, n_.x().dtype());
      MoveNumber("max", 2, n_.x().dtype());
    } else if (Before(12, "Dropout")) {
      MoveNumber("ratio", 1, DType::kFloat32);
    } else if (Before(10, "TopK")) {
      Move("k", 1, n_.builder().List({n_.Int("k")}));
    } else if (Before(20, "DFT")) {
      SetInput(2, n_.builder().Index(n_.Int("axis", 1)));
      node_.attributes.erase("axis");
    } else if (Before(9, "Upsample")) {
      const std::vector<float> scales = n_.FloatList("scales");
      Move("scales", 1,
           n_.builder().Constant({scales.begin(), scales.end()}, {std::ssize(scales)},
                                 DType::kFloat32));
    }
  }

  void UpdateAttributes() {
    Attributes& attributes = node_.attributes;
    if (node_.Is("Split") && !n_.x(1)) attributes.emplace("num_outputs", output_count_);
    if (node_.Is("Scatter")) node_.op_type = "ScatterElements";
    if (node_.Is("Dropout"))
      output_count_ = std::max<size_t>(output_count_, 2);  // For the gradient.
    if (node_.Is("Loop") && node_.inputs.size() < 2) node_.inputs.resize(2);
    if (Before(16, "RoiAlign"))
      attributes.emplace("coordinate_transformation_mode", "output_half_pixel");
    if (Before(20, "GridSample")) {
      const std::string mode = n_.String("mode", "bilinear");
      attributes.insert_or_assign("mode", mode.starts_with("bi") ? mode.substr(2) : mode);
    }
    if (Before(29, "HammingWindow")) attributes.merge(OldHammingCoefficients());
    if (Before(14, "BatchNormalization") && output_count_ > 1) {
      attributes.emplace("training_mode", 1);
      output_count_ = 3;
    }
    if (node_.Is("Resize") && node_.opset >= 11) {
      // Opset 11 wants empty tensors where later ones omit the input.
      for (size_t i = 1; i < node_.inputs.size(); ++i) {
        if (n_.x(i).dim(0).Is(0)) node_.inputs[i] = Value();
      }
    }
    if (Before(21, "GroupNormalization") && n_.Int("num_groups") > 0) {
      const int64_t groups = n_.Int("num_groups");
      for (size_t i = 1; i < node_.inputs.size(); ++i) {
        node_.inputs[i] =
            Flat(Expand(Unsqueeze(n_.x(i), {1}), {groups, SizeOf(n_.x(), 1) / groups}));
      }
      node_.opset = 21;
    }
  }

  // ONNX's inference takes the size of a letter from its first use, even if that one broadcasts.
  void BroadcastEinsumOperands() {
    if (!std::ranges::all_of(node_.inputs, [](Value x) { return x && x.has_rank(); })) return;
    const std::optional<EinsumEquation> equation = ParseEinsum(n_);
    if (!equation) return;
    for (const char letter : equation->output) {
      if (!absl::StrContains(n_.String("equation"), letter)) continue;  // Part of an ellipsis.
      std::vector<std::pair<Value*, int64_t>> uses;
      for (size_t i = 0; i < node_.inputs.size(); ++i) {
        const size_t axis = equation->inputs[i].find(letter);
        if (axis != std::string::npos) uses.emplace_back(&node_.inputs[i], axis);
      }
      const auto [first, first_axis] = uses.front();
      for (const auto& [other, axis] : uses) {
        if (!first->dim(first_axis).Is(1) || other->dim(axis).Is(1)) continue;
        *first = Expand(*first, {SizeOf(*other, axis), Ints(first->rank() - first_axis - 1, 1)});
      }
    }
  }

  // The operators whose meaning takes other nodes.
  std::optional<Values> Respell() {
    if (Before(13, "Softmax") || Before(13, "LogSoftmax") || Before(13, "Hardmax")) {
      // These worked on all axes from `axis` on at once.
      const int64_t axis = n_.Int("axis", 1);
      node_.attributes.insert_or_assign("axis", -1);
      node_.opset = 13;
      if (axis == -1 || (n_.x().has_rank() && axis == n_.x().rank() - 1)) return std::nullopt;
      const Value rows = Op("Flatten", {n_.x()}, {{"axis", axis}});
      return Values{ReshapeLike(StandIn(node_.op_type, {rows}, node_.attributes)[0], n_.x())};
    }
    if (Before(9, "BatchNormalization")) {
      const bool per_channel = n_.Int("spatial", 1) != 0;
      node_.attributes.erase("spatial");
      if (per_channel) return std::nullopt;
      Values inputs = {Op("Flatten", {n_.x()})};
      for (size_t i = 1; i < node_.inputs.size(); ++i) inputs.emplace_back(Flat(n_.x(i)));
      Values outputs = StandIn(node_.op_type, inputs, node_.attributes);
      outputs[0] = ReshapeLike(outputs[0], n_.x());
      return outputs;
    }
    if (node_.Is("Upsample") || Before(11, "Resize")) return Values{OldResize()};
    if (Before(9, "Scan")) return BatchedScan();
    if (node_.Is("ConvTranspose")) return ConvTransposeWithExplicitPads();
    return std::nullopt;
  }

  // With SAME padding, ONNX's inference adds output_padding to a size that already holds it, and
  // onnxruntime builds on both sizes. What its kernel crops does not depend on the input.
  std::optional<Values> ConvTransposeWithExplicitPads() {
    const Ints extra = n_.IntList("output_padding");
    if (!n_.String("auto_pad").starts_with("SAME") || n_.has("output_shape") ||
        std::ranges::count(extra, 0) == std::ssize(extra)) {
      return std::nullopt;
    }
    const std::optional<Window> window = ReadWindow(n_, std::ssize(extra), n_.x(1));
    if (!window || !n_.x(1)) return std::nullopt;
    const Value reach = (SpatialSizes(n_.x(1)) - 1) * window->dilations + 1;
    const Value total = Max(reach + extra - window->strides, 0);
    const Value before = window->auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
    for (const char* name : {"auto_pad", "pads"}) node_.attributes.erase(name);
    if (const std::optional<Ints> pads = Concat({before, total - before}, 0).constant_ints()) {
      node_.attributes.emplace("pads", *pads);
      return std::nullopt;
    }
    const Value whole = StandIn(node_.op_type, node_.inputs, node_.attributes)[0];
    return Values{PadOrCrop(whole, 2, -before, before - total)};
  }

  Value OldResize() {
    const bool nearest = n_.String("mode", "nearest") == "nearest";
    const auto resize = [&](Value x, Value scales, const char* rounding) {
      return StandIn("Resize", {x, Value(), scales},
                     {{"mode", nearest ? "nearest" : "linear"},
                      {"coordinate_transformation_mode", "asymmetric"},
                      {"nearest_mode", rounding}})[0];
    };
    const Value scales = n_.x(1);
    if (scales && scales.def()->tensor != nullptr) TrackContents(scales);
    const std::optional<Contents>& known = BakeContents(scales);
    const auto grows = [](const Element& scale) { return scale.real >= 1; };
    if (!nearest || node_.Is("Upsample") || (known && std::ranges::all_of(*known, grows))) {
      return resize(n_.x(), scales, "floor");
    }
    // The nearest neighbour was rounded down when enlarging, and up when shrinking.
    return resize(resize(n_.x(), Min(scales, 1), "ceil"), Max(scales, 1), "floor");
  }

  // Opset 8 ran a scan for each entry of a leading batch axis.
  Values BatchedScan() {
    const std::vector<const Graph*> bodies = Subgraphs(node_);
    if (n_.x(0) || bodies.size() != 1 || !n_.x(1)) {
      return {
          arena_.Fail("onnxgrad reads a Scan of opset 8 only without sequence_lens. Export with a "
                      "later opset.")};
    }
    return Repeat(SizeOf(n_.x(1), 0), {}, [&](Value sample, const Values&) {
      Operands inputs;
      for (size_t i = 1; i < node_.inputs.size(); ++i) inputs.emplace_back(Gather(n_.x(i), sample));
      const Attributes attributes = {
          {"body", arena_.CloseGraph(Rewriter(arena_).OpenCopy(*bodies[0]))},
          {"num_scan_inputs", n_.Int("num_scan_inputs")},
          {"scan_input_directions", n_.IntList("directions")}};
      const Values scan = n_.builder().Op("Scan", inputs, attributes, output_count_);
      return AnyPoisoned(scan) ? scan : ExpandNode(*Producer(scan[0]));
    });
  }

  Arena& arena_;
  Node node_;
  NodeView n_;
  size_t output_count_;
};

}  // namespace

Values AddLifted(Arena& arena, Node node, size_t output_count) {
  Values outputs = Lifter(arena, std::move(node), output_count).Lift();
  if (outputs.empty()) outputs.push_back(arena.Poison());
  return outputs;
}

TensorPtr ConstantTensor(const Node& node) {
  if (node.attributes.size() != 1) return nullptr;
  const auto& content = node.attributes.begin()->second.content;
  const auto numbers = [](DType dtype, const auto& list, bool scalar) {
    Contents elements;
    for (const auto number : list) {
      elements.push_back(IsFloat(dtype) ? RealElement(number, dtype)
                                        : Element{static_cast<int64_t>(number)});
    }
    return MakeTensor(dtype, scalar ? Ints() : Ints{std::ssize(list)}, elements);
  };
  if (const auto* tensor = std::get_if<TensorPtr>(&content)) return *tensor;
  if (const auto* one = std::get_if<int64_t>(&content))
    return numbers(DType::kInt64, Ints{*one}, true);
  if (const auto* list = std::get_if<Ints>(&content)) return numbers(DType::kInt64, *list, false);
  if (const auto* one = std::get_if<float>(&content))
    return numbers(DType::kFloat32, std::vector{*one}, true);
  if (const auto* list = std::get_if<std::vector<float>>(&content))
    return numbers(DType::kFloat32, *list, false);
  if (const auto* one = std::get_if<std::string>(&content)) return StringTensor({*one}, {});
  if (const auto* list = std::get_if<std::vector<std::string>>(&content))
    return StringTensor(*list, {std::ssize(*list)});
  return nullptr;
}

Attributes OldHammingCoefficients() { return {{"alpha", 25.0 / 46}, {"beta", 21.0 / 46}}; }

}  // namespace onnxgrad
