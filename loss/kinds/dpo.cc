// Direct preference optimization. Row 2i holds a prompt with its chosen reply, and row 2i + 1 the
// same with its rejected one. A pair's margin is the difference of their log-likelihoods, and the
// loss asks it to exceed the margin that the reference model gives.

#include "blocks/indexing.h"
#include "loss/kind.h"
#include "loss/terms.h"

namespace onnxgrad {
namespace {

Value LossOfEachToken(Value scores, Value labels, const CrossEntropyOptions& options) {
  CrossEntropyOptions unreduced = options;
  unreduced.reduction = Reduction::kNone;
  return CausalLmLoss(scores, labels, unreduced);
}

absl::StatusOr<Value> Dpo(const LossContext& context) {
  const Value scores = context.prediction();
  if (!scores.has_rank() || scores.rank() != 3 || scores.dim(0).constant().value_or(0) % 2 != 0) {
    return Refusal("`--loss dpo` needs scores for each token of an even number of rows, but gets ",
                   Describe(scores), ". Export the decoder with a dynamic batch.");
  }
  ASSIGN_OR_RETURN(const Value of_tokens,
                   context.ApplyToLabels(LossOfEachToken, /*over_sequences=*/true));
  const double beta = context.options.beta.value_or(0.1);
  context.settings["beta"] = beta;

  const std::optional<int64_t> rows = scores.dim(0).constant();
  const Type type =
      TensorType(DType::kFloat32, Shape{rows ? Dim(*rows / 2) : Dim::Symbol("pairs")});
  const Value reference = scores.arena()->NewInput(type, "reference_margins");
  context.inputs.push_back(MakePort("reference_margins", reference, Role::kLossInput));
  const Value margins = [&] {
    // The runtime's message for a batch of another size names the node.
    const Arena::Origin origin(*scores.arena(), "each_reference_margin_needs_two_rows",
                               [] { return std::string("the loss"); });
    const Value of_rows = ReduceSum(of_tokens, {1}, /*keep_dims=*/false);
    const Value of_pairs =
        Op("Reshape", {of_rows, JoinSizes(scores.builder(), {SizeOf(reference, 0), 2})});
    const Builder builder = scores.builder();
    return Gather(of_pairs, builder.Index(1), 1) - Gather(of_pairs, builder.Index(0), 1);
  }();
  context.outputs.push_back(MakePort("margins", margins, Role::kOutput));
  const Value shortfall = (Cast(reference, margins.dtype()) - margins) * beta;
  return Reduce(Op("Softplus", {shortfall}), context.ChooseReduction());
}

}  // namespace

LossKind DpoLossKind() {
  return {LossType::kDpo, "dpo", {"beta", "ignore_index", "reduction"}, Dpo};
}

}  // namespace onnxgrad
