#include "artifacts/no_cache.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/dtype.h"
#include "blocks/guards.h"
#include "blocks/indexing.h"
#include "ir/rewrite.h"
#include "loss/output_summary.h"

namespace onnxgrad {
namespace {

using Replacements = std::map<std::string, Value>;

const Port* FindTokens(const Ports& inputs) {
  for (const char* name : {"decoder_input_ids", "input_ids", "inputs_embeds"}) {
    const auto found = std::ranges::find(inputs, name, &Port::name);
    if (found != inputs.end() && found->value.has_rank() && found->value.rank() >= 2)
      return &*found;
  }
  return nullptr;
}

// The last inputs of a causal convolution, as in LFM2. They have a fixed size, and start as zeros.
bool IsConvolutionState(const Port& input) {
  return input.name.starts_with("past") && absl::StrContains(input.name, "conv");
}

// The axis along which a cache grows: the second last, or else the only one that is free to.
std::optional<int64_t> LengthAxis(Value cache, Value tokens) {
  Ints open;
  for (int64_t axis = 1; axis < cache.rank(); ++axis) {
    if (!cache.dim(axis).constant() && !Same(cache.dim(axis), tokens.dim(0))) open.push_back(axis);
  }
  if (std::ranges::count(open, cache.rank() - 2) > 0) return cache.rank() - 2;
  return open.size() == 1 ? std::optional(open[0]) : std::nullopt;
}

class CacheRemoval {
 public:
  explicit CacheRemoval(Arena& arena) : arena_(arena) {}

  absl::StatusOr<Replacements> ReplaceInputs(Ports& inputs) {
    const Port* found = FindTokens(inputs);
    if (found == nullptr && std::ranges::none_of(inputs, IsCacheInput)) return Replacements();
    if (found == nullptr) {
      return Refusal(
          "`--no-cache` is for decoders, but the model has no input 'input_ids' or "
          "'inputs_embeds' with a batch and a sequence axis. Leave the option out.");
    }
    const Port tokens = *found;
    if (tokens.value.dim(1).Is(1)) {
      return Refusal("`--no-cache`: ", Describe(tokens.value),
                     " holds one token at a time. Start "
                     "from the export that reads a whole prompt, or from the merged one.");
    }
    const Arena::Origin origin(arena_, "no_cache", [] { return std::string("`--no-cache`"); });
    Replacements replacements;
    Ports kept;
    const std::string prefix = tokens.name.starts_with("decoder_") ? "decoder_" : "";
    for (const Port& input : inputs) {
      if (IsCacheInput(input)) {
        ASSIGN_OR_RETURN(replacements[input.name], EmptyCache(input, tokens.value));
      } else if (IsOneOf(input.name, {"position_ids", "cache_position"})) {
        replacements[input.name] = Positions(input.value, tokens.value);
      } else if (input.name == "use_cache_branch") {
        // As a test of a size, so that only the branch without a cache is read.
        replacements[input.name] = Op("Shape", {Builder(&arena_).List({})}) > 0;
      } else if (input.name == prefix + "attention_mask") {
        ASSIGN_OR_RETURN(kept.emplace_back(), MaskFor(input, tokens));
        const Value mask = replacements[input.name] = kept.back().value;
        const Value zero = ZeroIfPaddedOnRight(Cast(mask, DType::kBool), "attention_mask");
        replacements[tokens.name] = tokens.value + Cast(zero, tokens.value.dtype());
      } else {
        kept.push_back(input);
      }
    }
    inputs = std::move(kept);
    return replacements;
  }

  absl::Status Finish(ImportedModel& model) const {
    const std::vector<bool> is_cache =
        model.outputs.empty() ? std::vector<bool>() : FindCache(model.outputs);
    for (int64_t i = std::ssize(is_cache) - 1; i >= 0; --i) {
      if (is_cache[i]) model.outputs.erase(model.outputs.begin() + i);
    }
    const auto hook = [this](const Node& node, const Node&) { return WithoutCache(node); };
    model.SetRoots(Rewriter(arena_, hook).Run(model.roots()));
    for (const Node* node : AllNodes(ValuesOf(model.outputs))) {
      ForgetSizesOfWindow(*node);
      for (const Value input : node->inputs) {
        if (const auto found = obstacles_.find(input.def()); found != obstacles_.end())
          return Refusal("`--no-cache`: ", Describe(*node), " needs ", found->second);
      }
    }
    return absl::OkStatus();
  }

 private:
  // Where zeros cannot stand for the cache, it is a placeholder that no node may be left to read.
  absl::StatusOr<Value> EmptyCache(const Port& input, Value tokens) {
    const Value cache = input.value;
    if (absl::StrContains(input.name, "encoder") || absl::StrContains(input.name, "cross")) {
      obstacles_[cache.def()] = Text(Quote(input.name),
                                     ", which holds the encoder's results. Start "
                                     "from the export without a past, or from the merged one.");
      return cache;
    }
    if (IsConvolutionState(input)) {
      if (cache.rank() != 3 || !cache.dim(1).constant() || !cache.dim(2).constant()) {
        return Refusal("`--no-cache`: ", Describe(cache),
                       " must have the shape [batch, channels, length], with the last two fixed. "
                       "Export the model so, or leave the option out.");
      }
      return Full(Builder(&arena_), {SizeOf(tokens, 0), ShapeOf(cache, 1, 3)}, 0, cache.dtype());
    }
    const std::optional<int64_t> length_axis = LengthAxis(cache, tokens);
    if (!length_axis) {
      return Refusal("`--no-cache`: ", Describe(cache),
                     " has no axis of its own that grows, so it "
                     "cannot be empty. Export the model with a dynamic cache, or without one.");
    }
    Shape shape = cache.shape();
    shape[*length_axis] = 0;
    Operands sizes;
    for (const Dim& dim : shape) {
      const bool is_batch = Same(dim, tokens.dim(0)) || (sizes.empty() && shape.size() == 4);
      if (!dim.constant() && !is_batch) {
        const Value placeholder = arena_.NewInput(TensorType(cache.dtype(), shape), input.name);
        obstacles_[placeholder.def()] =
            Text("the size ", Quote(dim.ToString()), " of ", Quote(input.name),
                 ". Give it with `--dim ", QuoteArgument(dim.ToString() + "=SIZE"), "`.");
        empty_.insert(placeholder.def());
        return placeholder;
      }
      sizes.push_back(dim.constant() ? Operand(*dim.constant()) : Operand(SizeOf(tokens, 0)));
    }
    const Value zeros = Full(Builder(&arena_), sizes, 0, cache.dtype());
    empty_.insert(zeros.def());
    return zeros;
  }

  Value Positions(Value input, Value tokens) const {
    if (!input.has_rank() || input.rank() < 1 || input.rank() > 2)
      return arena_.Fail(
          Text(Describe(input), " must have one or two axes. Leave the option out."));
    const Value positions = Cast(Iota(SizeOf(tokens, 1)), input.dtype());
    return input.rank() == 1 ? positions : Expand(positions, {ShapeOf(tokens, 0, 2)});
  }

  // Without a past, the mask is as long as the tokens.
  absl::StatusOr<Port> MaskFor(Port mask, const Port& tokens) const {
    if (!mask.value.has_rank() || mask.value.rank() != 2 ||
        (mask.value.dim(1).constant() && !Same(mask.value.dim(1), tokens.value.dim(1)))) {
      return Refusal("`--no-cache`: ", Describe(mask.value), " must be able to take the shape of ",
                     Describe(tokens.value), ". Export the model so, or leave the option out.");
    }
    const auto like = [&mask](const Type& type) {
      Shape shape = type.shape.value_or(Shape());
      shape.resize(2);
      return TensorType(mask.type.dtype, shape);
    };
    mask.value = arena_.NewInput(like(tokens.value.type()), mask.name);
    mask.type = like(tokens.type);
    return mask;
  }

  // The file declares these outputs as the cache of a sliding window, which they no longer are.
  static void ForgetSizesOfWindow(const Node& node) {
    if (!node.IsMicrosoft("GroupQueryAttention") || View(node).Int("sliding_window_cache") == 0)
      return;
    for (size_t i = 1; i < node.outputs.size(); ++i) node.outputs[i].def()->type.shape = Shape(4);
  }

  // Empty tensors cost time, and not every runtime takes them.
  std::optional<Values> WithoutCache(const Node& node) const {
    const auto is_empty = [this](Value input) { return empty_.contains(input.def()); };
    Values inputs = node.inputs;
    // The length of an empty cache is known, also where its other sizes are not.
    const Node* shape = inputs.empty() ? nullptr : ProducerIf(inputs[0], "Shape");
    const Value result = node.outputs[0];
    if ((node.Is("Shape") ? is_empty(inputs[0]) : shape != nullptr && is_empty(shape->inputs[0])) &&
        result.dtype() == DType::kInt64 && result.constant_ints() == Ints{0} && result.rank() < 2)
      return Values{result.rank() == 0 ? Builder(&arena_).Index(0) : Builder(&arena_).List({0})};
    if (node.Is("Concat") && !std::ranges::all_of(inputs, is_empty)) {
      if (std::erase_if(inputs, is_empty) == 0) return std::nullopt;
      if (inputs.size() == 1) return Values{Op("Identity", {inputs[0]})};
    } else if (std::ranges::any_of(inputs, is_empty) && (node.IsMicrosoft("GroupQueryAttention") ||
                                                         node.IsMicrosoft("MultiHeadAttention"))) {
      std::ranges::replace_if(inputs, is_empty, Value(&arena_, nullptr));
    } else {
      return std::nullopt;
    }
    return CopyWithInputs(arena_, node, inputs).outputs;
  }

  Arena& arena_;
  ValueSet empty_;
  absl::flat_hash_map<const ValueDef*, std::string> obstacles_;  // What a reader of each lacks.
};

}  // namespace

bool IsCacheInput(const Port& input) {
  const std::string name = absl::AsciiStrToLower(input.name);
  const auto has = [&name](const char* word) { return absl::StrContains(name, word); };
  const bool is_named_so =
      has("past_key") || has("past_value") || has("key_cache") || has("value_cache") ||
      IsConvolutionState(input) ||
      (name.starts_with("past") && name.find_first_not_of("_.0123456789", 4) == std::string::npos);
  return is_named_so && IsTensor(input.type) && IsFloat(input.type.dtype) &&
         input.value.has_rank() && input.value.rank() >= 3;
}

absl::StatusOr<ImportedModel> ImportWithoutCache(Arena& arena, const ModelFile::Ptr& file,
                                                 ImportOptions options) {
  CacheRemoval removal(arena);
  options.replace_inputs = [&removal](Ports& inputs) { return removal.ReplaceInputs(inputs); };
  ASSIGN_OR_RETURN(ImportedModel model, ImportModel(arena, file, options));
  RETURN_IF_ERROR(removal.Finish(model));
  return model;
}

}  // namespace onnxgrad
