// RNN, GRU and LSTM as one loop per direction.

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/text.h"
#include "blocks/expansions/activation.h"
#include "blocks/expansions/expansions.h"
#include "blocks/expansions/node_check.h"
#include "blocks/indexing.h"
#include "blocks/nodes.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

constexpr size_t kInputWeights = 1;
constexpr size_t kStateWeights = 2;
constexpr size_t kBias = 3;
constexpr size_t kLengths = 4;
constexpr size_t kFirstState = 5;
constexpr size_t kPeepholes = 7;

// What one direction computes with. Gates lie side by side along the last axis.
struct Direction {
  Value hidden_size;
  Value input_weights;  // [input, gates * hidden]
  Value state_weights;  // [hidden, gates * hidden]
  Value input_bias;     // This and the next two may be empty.
  Value state_bias;
  Value peepholes;
  std::vector<Activation> activations;
  std::optional<double> clip;

  Value Gates(Value all, int64_t first, int64_t count = 1) const {
    return Slice(all, -1, hidden_size * first, hidden_size * (first + count));
  }

  Value Activate(size_t which, Value x) const {
    return activations[which](clip ? Op("Clip", {x, -*clip, *clip}) : x);
  }
};

// DynamicQuantizeLSTM rounds what it multiplies by its weights to 8 bits.
Value AsMultiplied(const NodeView& n, Value x) {
  if (n.op_type() != "DynamicQuantizeLSTM") return x;
  const Values quantized = n.builder().Op("DynamicQuantizeLinear", {x}, {}, 3);
  return Op("DequantizeLinear", {quantized[0], quantized[1], quantized[2]});
}

Value PlusBias(Value x, Value bias) { return bias ? x + bias : x; }

Values SplitGates(Value all, size_t count) {
  return all.builder().Op("Split", {all}, {{"axis", 1}, {"num_outputs", count}}, count);
}

// The next states, from the projected input of one step and the states so far. Whatever is the same
// in all steps is computed when the Step is made, outside the loop.
using Step = std::function<Values(Value projected, const Values& states)>;

Step RnnStep(const NodeView& /*n*/, const Direction& d) {
  return [d](Value projected, const Values& states) -> Values {
    return {d.Activate(0, projected + PlusBias(MatMul(states[0], d.state_weights), d.state_bias))};
  };
}

Step GruStep(const NodeView& n, const Direction& d) {
  const bool linear_before_reset = n.Int("linear_before_reset") != 0;
  const auto linear = [&d](int64_t first, int64_t count) {
    const Value weights = d.Gates(d.state_weights, first, count);
    const Value bias = d.state_bias ? d.Gates(d.state_bias, first, count) : Value();
    return [weights, bias](Value x) { return PlusBias(MatMul(x, weights), bias); };
  };
  return [d, linear_before_reset, for_gates = linear(0, 2), for_candidate = linear(2, 1)](
             Value projected, const Values& states) -> Values {
    const Value hidden = states[0];
    const Values from_input = SplitGates(projected, 3);
    const Values from_state = SplitGates(for_gates(hidden), 2);
    const Value update = d.Activate(0, from_input[0] + from_state[0]);
    const Value reset = d.Activate(0, from_input[1] + from_state[1]);
    const Value recalled =
        linear_before_reset ? reset * for_candidate(hidden) : for_candidate(reset * hidden);
    const Value candidate = d.Activate(1, from_input[2] + recalled);
    return {candidate + update * (hidden - candidate)};
  };
}

Step LstmStep(const NodeView& n, const Direction& d) {
  const bool coupled = n.Int("input_forget") != 0;
  Values peepholes;
  for (int64_t i = 0; d.peepholes && i < 3; ++i) peepholes.push_back(d.Gates(d.peepholes, i));
  return [n, d, coupled, peepholes](Value projected, const Values& states) -> Values {
    // ONNX's order: input, output, forget, candidate.
    const Value recalled = MatMul(AsMultiplied(n, states[0]), d.state_weights);
    const Values sums = SplitGates(projected + PlusBias(recalled, d.state_bias), 4);
    const auto gate = [&](size_t i, Value cell) {
      return d.Activate(0, peepholes.empty() ? sums[i] : sums[i] + peepholes[i] * cell);
    };
    const Value input = gate(0, states[1]);
    const Value forget = coupled ? 1 - input : gate(2, states[1]);
    const Value cell = forget * states[1] + input * d.Activate(1, sums[3]);
    // As in onnxruntime, `clip` bounds the gates' sums but not the cell.
    return {gate(1, cell) * d.activations[2](cell), cell};
  };
}

struct Cell {
  int64_t gates;
  size_t states;
  std::vector<std::string> default_activations;
  Step (*make_step)(const NodeView&, const Direction&);
};

// onnxruntime takes 0 for a parameter of these that the node leaves out, whatever ONNX says.
bool DefaultsToZero(const std::string& activation) {
  const std::string name = absl::AsciiStrToLower(activation);
  return name == "affine" || name == "scaledtanh" || name == "thresholdedrelu";
}

// Those of all directions. Each takes the next alpha and beta only if it has such a parameter.
std::vector<Activation> ReadActivations(const NodeView& n, const Cell& cell, size_t directions,
                                        NodeCheck& check) {
  const size_t per_direction = cell.default_activations.size();
  const size_t needed = directions * per_direction;
  const std::vector<std::string> names = n.StringList("activations");
  // RNN's default names two activations even for one direction, and exporters copy it.
  const bool has_spare = n.op_type() == "RNN" && names.size() == 2;
  check.That(names.empty() || names.size() == needed || has_spare,
             Text("it needs ", Count(needed, "activation"), ", but names ", names.size()));
  const std::array lists = {n.FloatList("activation_alpha"), n.FloatList("activation_beta")};
  std::array<size_t, 2> used{};
  const auto next = [&](size_t i) -> std::optional<double> {
    if (used.at(i) == lists.at(i).size()) return std::nullopt;
    return lists.at(i)[used.at(i)++];
  };
  std::vector<Activation> activations;
  for (size_t i = 0; i < needed && !check.failed(); ++i) {
    const std::string name = names.empty() ? cell.default_activations[i % per_direction] : names[i];
    const auto parameter = [&](size_t which) {
      const std::optional<double> given = next(which);
      return given || !DefaultsToZero(name) ? given : 0;
    };
    activations.push_back(FindActivation(name, parameter, check));
  }
  return activations;
}

void CheckOperands(const NodeView& n, const Cell& cell, int64_t directions, NodeCheck& check) {
  check
      .Inputs(3, {{"X", {3}},
                  {"W", {3}},
                  {"R", {3}},
                  {"B", {2}},
                  {"sequence_lens", {1}},
                  {"initial_h", {3}},
                  {"initial_c", {3}},
                  {"P", {2}}})
      .OneOf("direction", {"forward", "reverse", "bidirectional"})
      .That(n.Int("layout") == 0 || n.Int("layout") == 1, "its layout must be 0 or 1")
      .That(n.Float("clip", 1) > 0, "its clip must be positive");
  const bool batch_first = n.Int("layout") == 1;
  const Dim batch = n.x().dim(batch_first ? 0 : 1);
  const Dim hidden = n.has("hidden_size") ? n.Int("hidden_size") : n.x(kStateWeights).dim(2);
  const Shape state =
      batch_first ? Shape{batch, directions, hidden} : Shape{directions, batch, hidden};
  check.HasShape(n.x(kInputWeights), {directions, hidden * cell.gates, n.x().dim(2)})
      .HasShape(n.x(kStateWeights), {directions, hidden * cell.gates, hidden})
      .HasShape(n.x(kBias), {directions, hidden * (2 * cell.gates)})
      .HasShape(n.x(kLengths), {batch})
      .HasShape(n.x(kFirstState), state)
      .HasShape(n.x(kFirstState + 1), state)
      .HasShape(n.x(kPeepholes), {directions, hidden * 3});
}

// One direction's part of an input; empty if that is omitted.
Value PartOf(const NodeView& n, size_t input, int64_t direction, int64_t axis = 0) {
  if (!n.x(input)) return {};
  return Gather(Widen(n.x(input)), n.builder().Index(direction), axis);
}

Direction ReadDirection(const NodeView& n, const Cell& cell, int64_t index,
                        const std::vector<Activation>& activations) {
  Direction d;
  d.hidden_size = SizeOf(n.x(kStateWeights), 2);
  d.input_weights = SwapLastAxes(PartOf(n, kInputWeights, index));
  d.state_weights = SwapLastAxes(PartOf(n, kStateWeights, index));
  if (const Value bias = PartOf(n, kBias, index)) {
    d.input_bias = d.Gates(bias, 0, cell.gates);
    d.state_bias = d.Gates(bias, cell.gates, cell.gates);
  }
  d.peepholes = PartOf(n, kPeepholes, index);
  const auto count = std::ssize(cell.default_activations);
  d.activations.assign(activations.begin() + index * count,
                       activations.begin() + (index + 1) * count);
  if (n.has("clip")) d.clip = n.Float("clip");
  return d;
}

// Returns the hidden states of all steps, then the final states. Where `active` ([time, batch, 1],
// or empty) is false, the states pass unchanged; so in reverse, a sequence starts at its own end.
Values RunSteps(const Step& step, Value projected, Value active, const Values& initial,
                bool reverse) {
  if (reverse) {
    projected = Flip(projected, 0);
    if (active) active = Flip(active, 0);
  }
  const Value length = SizeOf(projected, 0);
  Values results = Repeat(length, initial, [&](Value iteration, const Values& states) {
    // Loop's rule differentiates a Gather of exactly this form in linear time.
    Values next = step(Gather(projected, iteration, 0), states);
    if (active) {
      const Value active_now = Gather(active, iteration, 0);
      for (size_t i = 0; i < next.size(); ++i) next[i] = Where(active_now, next[i], states[i]);
    }
    next.push_back(next.front());
    return next;
  });
  // A loop without iterations does not know the shape of what it would have stacked.
  Value all = Reshape(results.back(), {length, ShapeOf(initial.front())});
  if (active) all = Where(active, all, 0);
  results.pop_back();
  results.insert(results.begin(), reverse ? Flip(all, 0) : all);
  return results;
}

Values Recurrent(const NodeView& n, const Cell& cell) {
  const std::string direction = n.String("direction", "forward");
  const int64_t directions = direction == "bidirectional" ? 2 : 1;
  NodeCheck check(n);
  CheckOperands(n, cell, directions, check);
  const std::vector<Activation> activations = ReadActivations(n, cell, directions, check);
  if (check.failed()) return check.Refusal();

  const bool batch_first = n.Int("layout") == 1;
  const int64_t direction_axis = batch_first ? 1 : 0;  // Of the states.
  Value x = Widen(batch_first ? Transpose(n.x(), {1, 0, 2}) : n.x());
  Value lengths;
  Value active;
  if (n.x(kLengths)) {
    lengths = Unsqueeze(Cast(n.x(kLengths), DType::kInt64), {1});
    active = AlongAxis(Iota(SizeOf(x, 0)), 0, 3) < lengths;
    x = Where(active, x, 0);  // Padding may hold anything, even NaN.
  }
  x = AsMultiplied(n, x);

  std::vector<Values> parts(1 + cell.states);
  for (int64_t index = 0; index < directions; ++index) {
    const Direction d = ReadDirection(n, cell, index, activations);
    const Operands state_shape = {SizeOf(x, 1), d.hidden_size};
    Values initial;
    for (size_t i = 0; i < cell.states; ++i) {
      const Value given = PartOf(n, kFirstState + i, index, direction_axis);
      initial.push_back(given ? Reshape(given, state_shape)
                              : Full(n.builder(), state_shape, 0, x.dtype()));
    }
    const Values results =
        RunSteps(cell.make_step(n, d), PlusBias(MatMul(x, d.input_weights), d.input_bias), active,
                 initial, index == 1 || direction == "reverse");
    parts[0].push_back(Unsqueeze(results[0], {1}));
    for (size_t i = 1; i < parts.size(); ++i) {
      // As in onnxruntime, an empty sequence ends in zeros and not in its initial state.
      const Value last = lengths ? Where(lengths > 0, results[i], 0) : results[i];
      parts[i].push_back(Unsqueeze(last, {direction_axis}));
    }
  }
  const Value all = Concat(parts[0], 1);
  Values outputs = {batch_first ? Transpose(all, {2, 0, 1, 3}) : all};
  for (size_t i = 1; i < parts.size(); ++i) outputs.push_back(Concat(parts[i], direction_axis));
  for (Value& output : outputs) output = Cast(output, n.x().dtype());
  return outputs;
}

}  // namespace

void AddRecurrentExpansions(Expansions& table) {
  table[{"", "RNN"}] = [](const NodeView& n) { return Recurrent(n, {1, 1, {"Tanh"}, RnnStep}); };
  table[{"", "GRU"}] = [](const NodeView& n) {
    return Recurrent(n, {3, 1, {"Sigmoid", "Tanh"}, GruStep});
  };
  table[{"", "LSTM"}] = [](const NodeView& n) {
    return Recurrent(n, {4, 2, {"Sigmoid", "Tanh", "Tanh"}, LstmStep});
  };
}

}  // namespace onnxgrad
