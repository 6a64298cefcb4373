#include "artifacts/features/halves.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "artifacts/features/cut.h"
#include "artifacts/features/own_tokens.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "blocks/likelihood.h"
#include "blocks/nodes.h"
#include "ir/rewrite.h"
#include "onnxgrad/runtime.h"
#include "passes/free_batch/examples.h"

namespace onnxgrad {
namespace {

// How many of the axes [examples, positions] a tensor starts with. Nothing if a trainer cannot take
// the tensor apart in this way.
using AxesOf = std::function<std::optional<int>(Value)>;

// Every driver can read and feed these.
bool IsPlainTensor(Value x) {
  using enum DType;
  const std::initializer_list<DType> types = {kFloat16, kFloat32, kFloat64, kInt8,
                                              kUint8,   kInt32,   kInt64,   kBool};
  return IsTensor(x.type()) && !x.type().is_optional && x.has_rank() &&
         std::ranges::count(types, x.dtype()) > 0;
}

// Whether an output may change with what these features hold at the padding.
bool ReadsPadding(const OwnTokens& tokens, const Values& features, const Values& outputs) {
  ValueSet tainted;
  for (const Value feature : features) {
    if (tokens.LeadingAxes(feature) == 2) tainted.insert(feature.def());
  }
  const auto is_tainted = [&tainted](Value x) { return tainted.contains(x.def()); };
  for (const Node* node : TopologicalOrder(outputs, nullptr)) {
    Values operands = Dependencies(*node);
    // That node only names the scores whose sum it hands on.
    if (node->op_type == kCrossEntropySum || node->Is("CastLike")) operands.resize(1);
    if (node->Is("Shape") || node->Is("Size") || std::ranges::none_of(operands, is_tainted))
      continue;
    for (const Value y : node->outputs) {
      if (!tokens.IsOwnThroughout(y)) tainted.insert(y.def());
    }
  }
  return std::ranges::any_of(outputs, is_tainted);
}

class Splitter {
 public:
  explicit Splitter(Generation& g) : g_(g), in_eval_(NeededValues(ValuesOf(g.forward.outputs))) {
    std::ranges::copy_if(g.forward.inputs, std::back_inserter(inputs_), [](const Port& port) {
      return port.role == Role::kInput && IsPlainTensor(port.value);
    });
    const auto first = std::ranges::find_if(inputs_, [](const Port& port) {
      return port.value.rank() > 0 && !port.value.dim(0).constant();
    });
    if (first != inputs_.end()) batch_ = first->value.dim(0);
  }

  std::optional<Halves> Run() {
    // No cut pays unless one does where a batch counts as one example, which is always right.
    const AxesOf of_batches = [](Value) { return 0; };
    const std::optional<Cut> by_batch = Find(of_batches);
    if (!by_batch) return std::nullopt;
    if (batch_.constant()) return Split(*by_batch, of_batches);

    const ExampleTracker examples = FollowExamples();
    const AxesOf of_examples = [&](Value x) -> std::optional<int> {
      const Examples* found = examples.Find(x);
      if (found == nullptr) return IsSharedInput(x) ? std::optional(0) : std::nullopt;
      return found->axis == 0 && Same(x.dim(0), batch_) ? std::optional(1) : std::nullopt;
    };
    const std::optional<Cut> by_example = Find(of_examples);
    if (const Port* mask = FindMask()) {
      const OwnTokens tokens = FollowTokens(*mask);
      const AxesOf of_texts = [&](Value x) {
        const std::optional<int> axes = tokens.IsOwn(x) ? tokens.LeadingAxes(x) : std::nullopt;
        return axes > 0 || IsSharedInput(x) ? axes : std::nullopt;
      };
      const std::optional<Cut> by_text = Find(of_texts);
      if (by_text && (!by_example || by_text->gain >= by_example->gain)) {
        DescribePadding(tokens, *mask, by_text->features);
        return Split(*by_text, of_texts, mask->value);
      }
    }
    return by_example ? Split(*by_example, of_examples) : Split(*by_batch, of_batches);
  }

 private:
  static bool IsSharedInput(Value x) {
    return Producer(x) == nullptr && StaticDims(x.type().shape);
  }

  std::optional<Cut> Find(const AxesOf& axes_of) const {
    Values inputs = ValuesOf(inputs_);
    std::erase_if(inputs, [&](Value x) { return !axes_of(x); });
    Values changing = g_.graphs.parameters.differentiated();
    std::ranges::copy(g_.graphs.parameters.statistics, std::back_inserter(changing));
    return FindCut(g_.roots, inputs, changing, batch_, [&](Value x) {
      return in_eval_.contains(x.def()) && IsPlainTensor(x) && axes_of(x);
    });
  }

  ExampleTracker FollowExamples() const {
    ExampleTracker tracker(batch_);
    for (const Port& port : inputs_) {
      const auto grows = [&tracker](const Dim& dim) { return tracker.Grows(dim); };
      if (Same(port.value.dim(0), batch_) && std::ranges::count_if(port.value.shape(), grows) == 1)
        tracker.AddInput(port.value);
    }
    for (const Node* node : TopologicalOrder(ValuesOf(g_.forward.outputs), nullptr)) {
      if (!IsZeroOfCheck(node->outputs[0])) tracker.Visit(*node);
    }
    return tracker;
  }

  // The name only suggests it. OwnTokens shows whether the model treats it as a mask.
  const Port* FindMask() const {
    const auto found = std::ranges::find_if(inputs_, [this](const Port& port) {
      const Value x = port.value;
      return absl::StrContains(port.name, "mask") && x.rank() == 2 && Same(x.dim(0), batch_) &&
             !x.dim(1).constant() && !Same(x.dim(1), batch_);
    });
    return found != inputs_.end() ? &*found : nullptr;
  }

  // A built-in loss's input of a label for each position, and the label that the loss skips.
  std::optional<std::pair<Port, int64_t>> LabelsLike(Value mask) const {
    const auto setting = g_.manifest.loss.find("ignored_labels");
    const Ints* ignored =
        setting != g_.manifest.loss.end() ? std::get_if<Ints>(&setting->second) : nullptr;
    const Port& last = g_.forward.inputs.back();
    if (ignored == nullptr || ignored->empty() || last.role != Role::kLossInput ||
        last.value.dtype() != DType::kInt64 ||
        !SameShape(last.value.type().shape, mask.type().shape))
      return std::nullopt;
    return std::pair(last, ignored->front());
  }

  OwnTokens FollowTokens(const Port& mask) const {
    OwnTokens tokens(mask.value);
    if (const auto labels = LabelsLike(mask.value))
      tokens.AddInput(labels->first.value, static_cast<double>(labels->second));
    for (const Port& port : g_.forward.inputs) tokens.AddInput(port.value);
    for (const Node* node : TopologicalOrder(g_.forward.roots(), nullptr)) tokens.Visit(*node);
    return tokens;
  }

  void DescribePadding(const OwnTokens& tokens, const Port& mask, const Values& features) {
    layout_["mask"] = mask.name;
    nlohmann::json& kinds = layout_["unpadded_for"] = nlohmann::json::array();
    if (!ReadsPadding(tokens, features, ValuesOf(g_.forward.outputs))) kinds = {"training", "eval"};
    Values predicted;
    for (const Ports* ports : {&g_.forward.outputs, &g_.forward.kept}) {
      for (const Port& port : *ports) {
        if (std::ranges::count(g_.model.outputs, port.name, &Port::name) > 0)
          predicted.push_back(port.value);
      }
    }
    if (!ReadsPadding(tokens, features, predicted)) kinds.push_back("prediction");
    const auto has_positions = [&tokens](Value x) { return tokens.LeadingAxes(x) == 2; };
    if (const auto labels = LabelsLike(mask.value);
        labels && std::ranges::any_of(features, has_positions))
      layout_.update({{"labels", labels->first.name}, {"ignored_label", labels->second}});
  }

  Halves Split(const Cut& cut, const AxesOf& axes_of, Value mask = {}) {
    const Arena::Origin origin(g_.arena, "features", [] { return std::string("the features"); });
    Halves halves{.features = {.name = kFeaturesModel}, .forward = g_.forward};
    const ValueSet needed = NeededValues(cut.features);
    for (const Port& port : inputs_) {
      if (!needed.contains(port.value.def()) && !Identical(port.value, mask)) continue;
      halves.features.inputs.push_back(port);
      layout_["axes"][port.name] = axes_of(port.value).value_or(0);
    }
    Value is_wanted;
    if (mask) {
      const Value lengths = g_.arena.NewInput(TensorType(DType::kInt64, Shape{batch_}));
      halves.features.inputs.push_back(MakePort(kLengthsInput, lengths, Role::kInput));
      layout_["axes"][kLengthsInput] = 1;
      is_wanted = Iota(SizeOf(mask, 1)) < Unsqueeze(lengths, {1});
    }

    absl::flat_hash_map<const ValueDef*, Value> stand_ins;
    for (Value feature : cut.features) {
      const std::string name = Text("onnxgrad.feature.", halves.features.outputs.size());
      const Value input = g_.arena.NewInput(feature.type(), name);
      stand_ins[feature.def()] = input;
      halves.forward.inputs.push_back(MakePort(name, input, Role::kFeature));
      const int axes = axes_of(feature).value_or(0);
      layout_["axes"][name] = axes;
      // This lets the packing of tokens leave the padding out.
      if (axes == 2 && IsFloat(feature.dtype())) {
        const Ints fixed_axes = AxisRange(2, feature.rank());
        feature =
            Where(fixed_axes.empty() ? is_wanted : Unsqueeze(is_wanted, fixed_axes), feature, 0);
      }
      halves.features.outputs.push_back(MakePort(name, feature, Role::kOutput));
    }
    Rewriter rest(g_.arena, [&](const Node&, const Node& original) -> std::optional<Values> {
      const auto is_feature = [&](Value y) { return stand_ins.contains(y.def()); };
      if (std::ranges::none_of(original.outputs, is_feature)) return std::nullopt;
      Values outputs;
      for (const Value y : original.outputs)
        outputs.push_back(is_feature(y) ? stand_ins[y.def()] : Value());
      return outputs;
    });
    halves.forward.SetRoots(rest.Run(g_.forward.roots()));
    halves.roots = rest.Run(g_.roots);
    halves.layout =
        layout_.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
    return halves;
  }

  Generation& g_;
  const ValueSet in_eval_;
  Ports inputs_;  // Those that the features may follow from.
  Dim batch_ = 1;
  nlohmann::json layout_;
};

}  // namespace

std::optional<Halves> SplitAtFeatures(Generation& g) { return Splitter(g).Run(); }

}  // namespace onnxgrad
