#include "artifacts/weigher.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "autograd/activity.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "ir/schema.h"
#include "onnxgrad/blocks.h"

namespace onnxgrad {
namespace {

// Losses keep a count of zero from being divided by.
Value WithoutZeroGuard(Value divisor) {
  const Node* node = Producer(divisor);
  if (node == nullptr) return divisor;
  if (IsOneOf(node->op_type, {"Cast", "Identity"})) return WithoutZeroGuard(node->inputs[0]);
  const bool is_guard = IsOneOf(node->op_type, {"Where", "Max", "Clip"});
  if (!is_guard) return divisor;
  const auto varies = [](Value x) { return x && x.dtype() != DType::kBool && !x.def()->contents; };
  if (std::ranges::count_if(node->inputs, varies) != 1) return divisor;
  return *std::ranges::find_if(node->inputs, varies);
}

Value AsNumber(Value count) { return Cast(AsScalar(count), DType::kFloat32); }

// Finds what the means at the end of a loss divide by.
struct CountFinder {
  const Activity& activity;
  const Ports& inputs;
  int steps_left = 200;

  // Empty unless `loss` is a mean, or adds means up.
  Value Find(Value loss) {
    const Node* node = Producer(loss);
    if (node == nullptr || --steps_left < 0) return {};
    Values operands = node->inputs;
    std::erase_if(operands, [this](Value x) { return !x || !activity.IsActive(x); });
    const bool are_numbers = std::ranges::all_of(
        operands, [](Value x) { return x.has_rank() && Product(x.shape()).Is(1); });
    if (are_numbers && IsOneOf(node->op_type, {"Add", "Sub", "Sum"})) return OfTerms(operands);
    if (operands.size() != 1) return {};
    if (!are_numbers) return node->Is("ReduceMean") ? ElementCountOf(operands[0]) : Value();
    if (!IsOneOf(node->op_type, {"Cast", "Div", "Identity", "Mul", "Neg", "ReduceMean", "ReduceSum",
                                 "Reshape", "Squeeze", "Unsqueeze"}))
      return {};
    const Value inner = Find(operands[0]);
    if (!node->Is("Div") || !Identical(operands[0], node->inputs[0]) || !ReadsData(node->inputs[1]))
      return inner;
    const Value divisor = WithoutZeroGuard(node->inputs[1]);
    return inner ? AsNumber(inner) * AsNumber(divisor) : divisor;
  }

  // The sum of the counts is exact where they are proportional. A penalty on the weights alone is
  // the same in each batch, and has no say.
  Value OfTerms(const Values& terms) {
    Value total;
    for (const Value term : terms) {
      if (!ReadsData(term)) continue;
      const Value count = Find(term);
      if (!count) return {};
      total = total ? AsNumber(total) + AsNumber(count) : count;
    }
    return total;
  }

  bool ReadsData(Value value) const {
    const ValueSet needed = NeededValues({value});
    return std::ranges::any_of(inputs,
                               [&](const Port& port) { return needed.contains(port.value.def()); });
  }
};

// Rebuilds a value from the inputs of another model. Sizes come from those inputs, so that the
// network itself is not needed. The result is empty where that fails.
class CountCopier {
 public:
  CountCopier(const Ports& inputs, const Values& copies, const ValueSet& trained)
      : inputs_(inputs), copies_(copies), trained_(trained), builder_(copies[0].builder()) {
    for (size_t i = 0; i < inputs.size(); ++i) done_[inputs[i].value.def()] = copies[i];
  }

  Value Copy(Value value) {
    if (!done_.contains(value.def())) {
      const Value copy = --steps_left_ < 0 ? Value() : Rebuild(value);
      done_[value.def()] = copy;
    }
    return done_.at(value.def());
  }

 private:
  Value Rebuild(Value value) {
    constexpr uint64_t kLargestTable = 1U << 20U;  // Such as the weights of the classes.
    const Node* node = Producer(value);
    if (const TensorPtr& tensor = value.def()->tensor) {
      const bool fits = tensor->data.size() <= kLargestTable && !trained_.contains(value.def());
      const Value weight = fits ? builder_.arena()->NewWeight(tensor, "") : Value();
      if (weight) TrackContents(weight);
      return weight;
    }
    if (node == nullptr || !node->domain.empty() || IsRandom(*node) || !Subgraphs(*node).empty())
      return {};
    if (const Value sizes = FromSizes(value)) return sizes;
    const Value first = View(*node).x();
    if (const Value count = node->Is("Size") ? CountOfElements(first) : Value()) return count;
    if (node->Is("Reshape") && SameShape(first.type().shape, value.type().shape))
      return Copy(first);
    Operands operands;
    for (const Value input : node->inputs) {
      const Value copy = input ? Copy(input) : Value();
      if (input && !copy) return {};
      operands.emplace_back(copy);
    }
    return builder_.Op(node->op_type, operands, node->attributes,
                       node->outputs.size())[OutputIndex(value)];
  }

  // For integers that inference knows as constants, or as dims of the inputs.
  Value FromSizes(Value value) const {
    const std::optional<Contents>& contents = value.def()->contents;
    if (!contents || value.dtype() != DType::kInt64 || !value.has_rank() || value.rank() > 1)
      return {};
    Operands pieces;
    for (const Element& element : *contents) {
      const Value size = SizeLike(element.integer);
      if (!size) return {};
      pieces.emplace_back(size);
    }
    const Value list = JoinSizes(builder_, pieces);
    return value.rank() == 0 ? AsScalar(list) : list;
  }

  Value CountOfElements(Value x) const {
    if (!x.has_rank()) return {};
    Value product = builder_.List({1});
    for (const Dim& dim : x.shape()) {
      const Value size = SizeLike(dim);
      if (!size) return {};
      product = product * size;
    }
    return AsScalar(product);
  }

  Value SizeLike(const Dim& dim) const {
    if (const std::optional<int64_t>& size = dim.constant()) return builder_.List({*size});
    // The loss's inputs come last, and have the sizes that count if one name has several.
    for (size_t i = inputs_.size(); i-- > 0;) {
      const Value input = inputs_[i].value;
      if (!IsTensor(input.type()) || !input.has_rank()) continue;
      if (Same(Product(input.shape()), dim)) return ElementCountOf(copies_[i]);
      for (int64_t axis = 0; axis < input.rank(); ++axis) {
        if (Same(input.dim(axis), dim)) return SizeOf(copies_[i], axis);
      }
    }
    return {};
  }

  const Ports& inputs_;
  const Values& copies_;
  const ValueSet& trained_;
  Builder builder_;
  absl::flat_hash_map<const ValueDef*, Value> done_;
  int steps_left_ = 200;
};

}  // namespace

absl::Status MakeWeigher(Generation& g) {
  const Ports& inputs = g.forward.inputs;
  const Parameters& parameters = g.graphs.parameters;
  if (inputs.empty() || parameters.trainable.empty()) return absl::OkStatus();
  const Activity activity(*g.rules, {g.roots[0]}, parameters.differentiated());
  const Value count = CountFinder{activity, inputs}.Find(g.roots[0]);
  if (!count || count.constant_ints()) return absl::OkStatus();

  std::vector<std::pair<std::string, Type>> declared;
  for (const Port& input : inputs) {
    Type type = input.value.type();
    for (Dim& dim : type.shape ? std::span(*type.shape) : std::span<Dim>())
      dim = dim.constant() ? dim : Dim();
    declared.emplace_back(Text("input", declared.size()), type);
  }
  const ValueSet stored = SetOf(parameters.stored);
  const auto body = [&](const Values& copies) {
    const Value copy = CountCopier(inputs, copies, stored).Copy(count);
    return copy ? AsNumber(copy) : copy;
  };
  // A count that needs the network itself gives no model, and the batches then weigh alike.
  const int opset = std::clamp(g.model.opset, kOldestOutputOpset, kNewestOrtOpset);
  if (const absl::StatusOr<std::string> model = BuildModel(declared, body, opset); model.ok())
    g.weigher = absl::Base64Escape(*model);
  return absl::OkStatus();
}

}  // namespace onnxgrad
