#include "optim/update.h"

#include <limits>

#include "base/dim.h"
#include "base/dtype.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"
#include "onnxgrad/runtime.h"
#include "optim/in_place.h"

namespace onnxgrad {
namespace {

// The state that a 16-bit parameter has besides the rule's: what rounding took off its last value.
// With it, steps that are too small for 16 bits add up.
constexpr const char* kRemainder = kRemainderState;

// With a last axis of 1, as a pointwise convolution's weight has, onnxruntime would broadcast a
// scalar one element at a time. So an elementwise rule gets such tensors flat.
Value ShapedFor(const Optimizer& optimizer, Value x) {
  return optimizer.is_elementwise && x.dim(-1).Is(1) ? Flat(x) : x;
}

// A result of the rule, in the type and shape of the value that it replaces.
Value InPlaceOf(Value old, Value result, Value given, const std::string& what) {
  if (!result || !SameShape(result.type().shape, given.type().shape)) {
    if (AnyPoisoned({result})) return result;
    return old.builder().Fail(Text("its update must give ", given.type(), " for ", what, ", not ",
                                   Describe(result), "."));
  }
  return ReshapeLike(Cast(result, old.dtype()), old);
}

// Nothing changes if `is_taken` is given and false.
UpdatedTensor UpdateTensor(const Optimizer& optimizer, Value rate, Value step, Value parameter,
                           Value gradient, Value is_taken) {
  Arena& arena = *parameter.arena();
  const std::string& parameter_name = parameter.def()->name;
  const UpdateRule& rule =
      optimizer.undecayed.contains(parameter_name) ? optimizer.undecayed_rule : optimizer.rule;
  if (optimizer.rate_scales.contains(parameter_name))
    rate = rate * optimizer.rate_scales.at(parameter_name);
  const auto if_taken = [is_taken](Value next, Value old) {
    const bool fits = next && SameShape(next.type().shape, old.type().shape);
    return is_taken && fits ? Where(is_taken, Cast(next, old.dtype()), old) : next;
  };
  const size_t first_id = arena.node_count();
  const Value wide = Widen(ShapedFor(optimizer, parameter));
  TensorUpdate update{wide, gradient, Cast(rate, wide.dtype()), Cast(step, wide.dtype())};
  UpdatedTensor updated;
  for (const auto& [name, initial] : InitialState(optimizer, parameter)) {
    if (AnyPoisoned({initial})) return {initial};
    const bool has_sizes = initial && (StaticDims(initial.type().shape) ||
                                       SameShape(initial.type().shape, parameter.type().shape));
    if (name.empty() || !has_sizes || !IsNumeric(initial.dtype()) ||
        initial.dtype() == DType::kBool) {
      return {
          arena.Fail(Text("its state ", Quote(name),
                          " must have a name, and be a tensor of numbers with fixed sizes, but is ",
                          Describe(initial), "."))};
    }
    const Value input = updated.state_inputs[name] = arena.NewInput(initial.type());
    update.state[name] = ShapedFor(
        optimizer, IsBuiltAsZeros(initial) ? input : Where(Equal(step, 1), initial, input));
  }

  const bool has_remainder = wide.dtype() != parameter.dtype();
  if (has_remainder) update.parameter = wide + update.state.extract(kRemainder).mapped();
  OptimizerState given = update.state;
  Values before = {parameter};
  const Value exact_before = update.parameter;
  const Value exact = if_taken(rule.update(update), exact_before);
  Values after = {InPlaceOf(parameter, exact, wide, "the parameter")};
  if (has_remainder && !AnyPoisoned(after)) {
    given[kRemainder] = update.state[kRemainder] =
        Cast(exact, wide.dtype()) - Widen(Cast(exact, parameter.dtype()));
  }
  if (AnyPoisoned(after)) return {after[0]};
  for (const auto& [name, input] : updated.state_inputs) {
    before.push_back(input);
    const Value next = update.state[name];
    after.push_back(
        InPlaceOf(input, name == kRemainder ? next : if_taken(next, ShapedFor(optimizer, input)),
                  given.at(name), Text("the state ", Quote(name))));
  }
  for (const auto& [name, value] : update.state) {
    if (!given.contains(name))
      arena.Fail(
          Text("its update uses the state ", Quote(name), ", which the initial state lacks."));
  }
  if (!IsSafeInPlace(before, after, first_id)) after = AfterAllReads(after, rate);
  auto next = after.begin();
  updated.parameter = *next++;
  for (const auto& [name, input] : updated.state_inputs) updated.state[name] = *next++;
  return updated;
}

}  // namespace

OptimizerState InitialState(const Optimizer& optimizer, Value parameter) {
  // The state of a 16-bit parameter is float32, in which squared gradients do not vanish.
  const Value wide = Widen(parameter);
  OptimizerState state =
      optimizer.rule.initial_state ? optimizer.rule.initial_state(wide) : OptimizerState();
  for (const char* reserved : {kRemainder, +kLossScaleState}) {
    if (!state.contains(reserved)) continue;
    return {{reserved, wide.builder().Fail(Text("the name '", reserved,
                                                "' is reserved. Give that state another."))}};
  }
  if (wide.dtype() != parameter.dtype()) state[kRemainder] = ZerosLike(wide);
  return state;
}

Value JointNorm(const Values& gradients) {
  Value squares;
  for (const Value gradient : gradients) {
    const Value wide = Widen(gradient);
    const Value sum = SumAll(wide * wide);
    if (squares && sum.dtype() == DType::kFloat64) squares = Cast(squares, sum.dtype());
    squares = squares ? squares + Cast(sum, squares.dtype()) : sum;
  }
  return Sqrt(squares);
}

Value IsFinite(Value norm) { return norm < std::numeric_limits<double>::infinity(); }

Updates Update(const Optimizer& optimizer, Value learning_rate, Value step,
               const Values& parameters, Values gradients, Value norm) {
  const Arena::Origin origin(*step.arena(), "optimizer",
                             [] { return std::string("the optimizer"); });
  for (Value& gradient : gradients) gradient = Widen(ShapedFor(optimizer, gradient));
  if (!norm && (optimizer.clip_grad_norm || optimizer.skips_nonfinite)) norm = JointNorm(gradients);
  Updates updates{.gradient_norm = norm};
  if (optimizer.clip_grad_norm) {
    const Value scale = Min(*optimizer.clip_grad_norm / (norm + 1e-6), 1);
    for (Value& gradient : gradients) gradient = gradient * Cast(scale, gradient.dtype());
  }
  const Value is_taken =
      optimizer.skips_nonfinite ? IsFinite(Cast(norm, DType::kFloat32)) : Value();
  for (size_t i = 0; i < parameters.size(); ++i) {
    updates.tensors.push_back(
        UpdateTensor(optimizer, learning_rate, step, parameters[i], gradients[i], is_taken));
  }
  return updates;
}

}  // namespace onnxgrad
