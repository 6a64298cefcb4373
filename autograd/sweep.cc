#include "autograd/sweep.h"

#include <algorithm>

#include "autograd/cotangents.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"

namespace onnxgrad {
namespace {

// A user's rule gets no benefit of the doubt between two plainly named dims, such as a gradient of
// [1, 4] for [batch, 4].
bool PlainlyDiffer(const Dim& a, const Dim& b) {
  return Differ(a, b) || (IsPolynomial(a) && IsPolynomial(b) && !Same(a, b));
}

bool Fits(const Type& found, const Type& wanted, bool is_custom) {
  if (found.is_sequence != wanted.is_sequence) return false;
  if (IsTyped(found) && IsTyped(wanted) && found.dtype != wanted.dtype) return false;
  if (!found.shape || !wanted.shape) return true;
  return std::ranges::equal(*found.shape, *wanted.shape,
                            std::not_fn(is_custom ? PlainlyDiffer : Differ));
}

}  // namespace

bool Backward::has_dy(size_t index) const {
  return index < output_gradients_.size() && output_gradients_[index];
}

Value Backward::dy(size_t index) const {
  if (has_dy(index)) return output_gradients_[index];
  return y(index) ? ZeroGradient(y(index)) : y(index);
}

bool Backward::needs(size_t index) const {
  return sweep_->IsActive(x(index)) && IsDifferentiableInput(sweep_->rules().Find(node()), index);
}

Value GradientWhere(const Backward& n, Value passes) {
  // A 16-bit gradient overflows easily.
  const bool selects = n.sweep().MayBeInfinite(n.y()) || BitWidth(n.dy().dtype()) < 32;
  return selects ? Where(passes, n.dy(), 0) : n.dy() * Indicator(passes, n.dy().dtype());
}

Values Sweep::Run(Arena& arena, const Rules& rules, const Values& outputs, const Values& seeds,
                  const Values& sources, size_t first_id) {
  Values seeded;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (seeds[i]) seeded.push_back(outputs[i]);
  }
  const Activity activity(rules, seeded, sources, arena.scope(), nullptr, first_id);
  Sweep sweep(arena, rules, activity);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (seeds[i]) sweep.Accumulate(outputs[i], seeds[i]);
  }
  for (auto next = activity.nodes().rbegin(); next != activity.nodes().rend(); ++next) {
    const Node& node = **next;
    if (node.scope != arena.scope()) continue;
    const Rule* rule = rules.Find(node);
    const auto describe = [&] {
      const std::string origin = node.generated ? Text(" in ", Quote(node.name)) : "";
      return Text(
          rule != nullptr && rule->is_custom ? "the custom gradient of " : "the gradient of ",
          Describe(node), origin);
    };
    const Arena::Origin origin(arena, Text(node.name, "/grad"), describe,
                               absl::StatusCode::kUnimplemented);
    if (rule == nullptr) {
      arena.Fail("there is no rule for it");
    } else {
      sweep.Visit(node, *rule);
    }
  }
  Values gradients;
  for (const Value source : sources) gradients.push_back(sweep.GradientOf(source));
  return gradients;
}

Value Sweep::GradientOf(Value primal) const {
  const auto found = gradients_.find(primal.def());
  return found == gradients_.end() ? Value() : found->second;
}

void Sweep::Accumulate(Value primal, Value gradient) {
  if (!IsActive(primal)) return;
  gradient = WithShape(gradient, primal.type().shape);
  const Value earlier = GradientOf(primal);
  gradients_[primal.def()] = earlier ? AddGradients(earlier, gradient) : gradient;
}

void Sweep::Visit(const Node& node, const Rule& rule) {
  Values incoming;
  for (const Value output : node.outputs) incoming.push_back(GradientOf(output));
  if (AnyPoisoned(incoming) || std::ranges::none_of(incoming, &Value::operator bool)) return;
  const size_t faults = arena_.faults().size();
  if (rule.needs_ranks) {
    for (const Value input : Dependencies(node)) input.shape();
    node.outputs[0].shape();
  }
  for (const Graph* graph : Subgraphs(node)) {
    if (rule.is_custom &&
        std::ranges::any_of(graph->captures, [this](Value v) { return IsActive(v); })) {
      arena_.Fail(
          "its subgraph reads values that need a gradient, which a custom rule cannot give");
    }
  }
  if (arena_.faults().size() > faults) return;

  Backward n(View(node), incoming, this);
  const auto is_past_pole = [this](Value output) { return past_pole_.contains(output.def()); };
  if (rule.is_custom || HasPole(n) || std::ranges::any_of(node.outputs, is_past_pole)) {
    for (const Value input : Dependencies(node)) past_pole_.insert(input.def());
  }
  Grads gradients = rule.apply(n);
  if (arena_.faults().size() > faults) return;
  if (!rule.is_custom) masking_.KeepZeros(n, gradients);
  // Empty ones at the end stand for optional inputs that this node omits.
  while (!gradients.empty() && !gradients.back()) gradients.pop_back();
  if (rule.is_custom && gradients.size() > node.inputs.size()) {
    arena_.Fail(Text("the rule returned ", Count(gradients.size(), "gradient"), " for ",
                     Count(node.inputs.size(), "input"), ". Return one for each input, in order."));
    return;
  }
  gradients.resize(node.inputs.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (n.needs(i)) Receive(rule, node, i, gradients[i]);
  }
}

void Sweep::Receive(const Rule& rule, const Node& node, size_t index, Value gradient) {
  const Value input = node.inputs[index];
  const Type wanted = GradientType(input);
  if (!gradient) {
    arena_.Fail(Text("the rule gives no gradient for input ", index, ", ", Describe(input),
                     ", which needs one. Return one, or freeze what lies behind that input."));
    return;
  }
  if (gradient.arena() != &arena_) {
    arena_.Fail(Text("the gradient for input ", index, " belongs to another model"));
    return;
  }
  if (rule.broadcasts) gradient = SumLike(gradient, input);
  if (!rule.is_custom && !wanted.is_sequence && IsTyped(wanted))
    gradient = Cast(gradient, wanted.dtype);
  if (AnyPoisoned({gradient})) return;
  if (!Fits(gradient.type(), wanted, rule.is_custom)) {
    arena_.Fail(
        Text("the gradient for input ", index, ", ", Describe(input), ", is ", gradient.type(),
             ". It must have that input's type and shape; SumLike, ReshapeLike and Cast help."));
    return;
  }
  Accumulate(input, gradient);
}

}  // namespace onnxgrad
