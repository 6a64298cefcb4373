// Rows 2i and 2i + 1 are a pair. Each row must pick its partner among all others, by their cosines.

#include "blocks/indexing.h"
#include "loss/kind.h"
#include "loss/pooling.h"
#include "loss/terms.h"

namespace onnxgrad {
namespace {

absl::StatusOr<Value> Contrastive(const LossContext& context) {
  const Value given =
      ExamplesFirst(context.prediction(), ExampleAxis(context.prediction(), context.inputs));
  if (context.given.size() > 1) return BadOption("`--loss contrastive` reads one `--loss-input`.");
  if (!given.has_rank() || given.rank() < 2 || given.dim(0).constant().value_or(0) % 2 != 0) {
    return Refusal(
        "`--loss contrastive` needs a vector for each of an even number of rows, but gets ",
        Describe(given), ". If the batch is fixed, give `--free-batch`.");
  }
  ASSIGN_OR_RETURN(const Pooling pooling, ChoosePooling(given, context.model, context.options));
  if (pooling.padding) context.settings.merge(SettingsOf(*pooling.padding));
  const Value x = Pooled(given, pooling);
  if (x.rank() != 2) {
    return Refusal("`--loss contrastive` needs one vector for each row, but gets ", Describe(given),
                   ". Give `--pool mean`.");
  }
  const double temperature = context.options.temperature.value_or(0.05);
  context.settings["temperature"] = temperature;

  const Value unit = x / Sqrt(Max(ReduceSum(x * x, {1}), 1e-24));
  const Value rows = Iota(SizeOf(x, 0));
  const Value is_itself = Equal(Unsqueeze(rows, {1}), rows);
  const Value scores = Where(is_itself, -1e30, MatMul(unit, Transpose(unit, {1, 0})) / temperature);
  const Value partners = [rows] {
    // The runtime's message for an odd batch names the node.
    const Arena::Origin origin(*rows.arena(), "the_batch_must_consist_of_pairs",
                               [] { return std::string("the loss"); });
    return ReshapeLike(Flip(Reshape(rows, {-1, 2}), 1), rows);
  }();
  return Likelihood(scores, partners, {.reduction = context.ChooseReduction()});
}

}  // namespace

LossKind ContrastiveLossKind() {
  return {LossType::kContrastive, "contrastive", {"temperature", "reduction"}, Contrastive};
}

}  // namespace onnxgrad
