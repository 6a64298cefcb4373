#include "artifacts/guard_loss.h"

#include <algorithm>

#include "artifacts/no_cache.h"
#include "blocks/guards.h"
#include "blocks/indexing.h"

namespace onnxgrad {
namespace {

Value MatrixInput(const Ports& inputs, const char* name) {
  const auto found = std::ranges::find(inputs, name, &Port::name);
  const bool is_matrix =
      found != inputs.end() && found->value.has_rank() && found->value.rank() == 2;
  return is_matrix ? found->value : Value();
}

// For a decoder that --no-cache has not checked already. It counts its positions from the start of
// each row, unless it takes them as an input. GroupQueryAttention does so even then.
Value ZeroIfDecoderReadsPadding(const Model& model) {
  Value mask = MatrixInput(model.inputs, "decoder_attention_mask");
  if (!mask) mask = MatrixInput(model.inputs, "attention_mask");
  const bool counts_mask = std::ranges::any_of(AllNodes(model.roots()), [](const Node* node) {
    return node->IsMicrosoft("GroupQueryAttention");
  });
  if (!mask || (!counts_mask && std::ranges::none_of(model.inputs, IsCacheInput))) return {};
  const Value is_real = Cast(mask, DType::kBool);
  const Value positions = MatrixInput(model.inputs, "position_ids");
  if (counts_mask || !positions) return ZeroIfPaddedOnRight(is_real, "attention_mask");

  // The mask also covers the cache. A token behind padding must have a position that skips it.
  const Value real = Cast(is_real, DType::kInt64);
  const Value real_before = Op("CumSum", {real, mask.builder().Index(1)}, {{"exclusive", 1}});
  const auto without_cache = [&](Value x) {
    return Slice(x, 1, SizeOf(mask, 1) - SizeOf(positions, 1), SizeOf(mask, 1));
  };
  const Value is_unshifted = Equal(real_before, Iota(SizeOf(mask, 1)));
  return ZeroIfAll(without_cache(Not(is_real) | is_unshifted) |
                       (Cast(positions, DType::kInt64) <= without_cache(real_before)),
                   "position_ids_must_not_count_the_padding");
}

}  // namespace

absl::Status GuardLoss(Generation& g) {
  const Arena::Origin origin(g.arena, "loss", [] { return std::string("the loss"); });
  Value& loss = g.forward.outputs[0].value;
  if (const Value zero = g.options.no_cache ? Value() : ZeroIfDecoderReadsPadding(g.forward))
    loss = loss + Cast(zero, loss.dtype());
  // Target `ort` runs on onnxruntime, where such a lookup is an error.
  if (g.options.target == Target::kStandard) loss = NanIfLookupFails(loss);
  g.roots[0] = loss;
  return absl::OkStatus();
}

}  // namespace onnxgrad
