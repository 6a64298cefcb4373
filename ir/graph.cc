#include "ir/graph.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "ir/schema.h"

namespace onnxgrad {

Arena::Arena() : schemas_(std::make_unique<Schemas>()) {}
Arena::~Arena() = default;

Value Arena::NewValue(ValueDef def) {
  return {this, values_.emplace_back(std::make_unique<ValueDef>(std::move(def))).get()};
}

Type Arena::Identify(Type type) {
  // The elements of a sequence may differ from each other, so no one symbol describes them.
  if (!type.shape || type.is_sequence) return type;
  for (Dim& dim : *type.shape) {
    if (dim.is_unknown()) dim = AnonymousDim(anonymous_dims_++);
  }
  return type;
}

Value Arena::NewInput(Type type, std::string name) {
  return NewValue({.type = Identify(std::move(type)), .name = std::move(name), .scope = scope()});
}

Value Arena::NewWeight(TensorPtr tensor, std::string name) {
  Type type = TypeOf(*tensor);
  return NewValue({.type = std::move(type), .name = std::move(name), .tensor = std::move(tensor)});
}

Value Arena::Literal(DType dtype, Ints dims, Contents elements) {
  TensorPtr tensor = MakeTensor(dtype, std::move(dims), elements);
  Value& literal = literals_[Text(dtype, tensor->dims, *tensor->data.Read())];
  if (!literal) {
    literal = NewWeight(std::move(tensor), "");
    TrackContents(literal);
  }
  return literal;
}

Node* Arena::NewNode(Node node, std::vector<Type> output_types) {
  if (nodes_.size() == kMaxBuiltNodes) {
    faults_.Add(OverLimit("the model's gradient needs more than ", Count(kMaxBuiltNodes, "node"),
                          ". Train fewer parameters, or nest loops less deeply."));
  }
  Node& placed = *nodes_.emplace_back(std::make_unique<Node>(std::move(node)));
  placed.id = nodes_.size() - 1;
  placed.scope = scope();
  placed.has_no_subgraphs = std::ranges::none_of(placed.attributes, [](const auto& entry) {
    return std::holds_alternative<const Graph*>(entry.second.content);
  });
  for (const Origin* origin = origin_; origin != nullptr && placed.name.empty();
       origin = origin->outer_) {
    placed.name = origin->name_;
  }
  placed.outputs.clear();
  for (Type& type : output_types) {
    placed.outputs.push_back(
        NewValue({.type = Identify(std::move(type)), .producer = &placed, .scope = scope()}));
  }
  return &placed;
}

void Arena::Rehome(Value value, Value twin) {
  Node& home = *nodes_[Producer(twin)->id];
  home.outputs[OutputIndex(twin)] = value;
  value.def()->producer = &home;
}

void Arena::FreeUnused(const Values& roots, size_t first_id) {
  std::vector<bool> is_used(nodes_.size() - first_id);
  for (const Node* node : AllNodes(roots, scope(), first_id)) is_used[node->id - first_id] = true;
  const auto is_older = [first_id](const std::unique_ptr<ValueDef>& value) {
    return value->producer != nullptr && value->producer->id < first_id;
  };
  const auto is_unused = [&](const std::unique_ptr<ValueDef>& value) {
    return value->producer != nullptr && !is_used[value->producer->id - first_id];
  };
  const auto newer = std::find_if(values_.rbegin(), values_.rend(), is_older).base();
  values_.erase(std::remove_if(newer, values_.end(), is_unused), values_.end());
  for (size_t id = first_id; id < nodes_.size(); ++id) {
    if (!is_used[id - first_id]) nodes_[id].reset();
  }
}

void Arena::OpenGraph(bool is_loop_body) {
  open_.push_back(&graphs_.emplace_back(Graph{.parent = scope(), .is_loop_body = is_loop_body}));
}

Value Arena::AddGraphInput(Type type, std::string name) {
  return open_.back()->inputs.emplace_back(NewInput(std::move(type), std::move(name)));
}

const Graph* Arena::CloseGraph(Values outputs) {
  Graph* graph = open_.back();
  open_.pop_back();
  graph->outputs = std::move(outputs);
  ValueSet seen;
  const auto capture = [&](const Values& values) {
    for (const Value value : values) {
      if (value && value.def()->scope != graph && seen.insert(value.def()).second) {
        graph->captures.push_back(value);
      }
    }
  };
  for (const Node* node : TopologicalOrder(graph->outputs, graph)) capture(Dependencies(*node));
  capture(graph->outputs);
  return graph;
}

Value Arena::Fail(const std::string& message) {
  std::string text = message;
  absl::StatusCode code = absl::StatusCode::kFailedPrecondition;
  for (const Origin* origin = origin_; origin != nullptr; origin = origin->outer_) {
    text = Text(origin->describe_(), ": ", text);
    code = origin->code_;
  }
  faults_.Add({code, text});
  return Poison();
}

Value Arena::Poison() { return NewValue({.poisoned = true}); }

Arena::Origin::Origin(Arena& arena, std::string name, std::function<std::string()> describe,
                      absl::StatusCode code)
    : arena_(arena),
      outer_(std::exchange(arena.origin_, this)),
      name_(std::move(name)),
      describe_(std::move(describe)),
      code_(code) {}

Arena::Origin::Origin(const Node& node)
    : Origin(*node.outputs.front().arena(), node.name, [&node] { return Describe(node); }) {}

ValueSet SetOf(const Values& values) {
  ValueSet set;
  for (const Value value : values) set.insert(value.def());
  return set;
}

const Node* ProducerIf(Value value, const char* standard_op) {
  const Node* node = Producer(value);
  return node != nullptr && node->Is(standard_op) ? node : nullptr;
}

Value SkipCopies(Value value) {
  for (const Node* node = Producer(value); node != nullptr; node = Producer(value)) {
    const bool is_cast = node->Is("Cast") || node->Is("CastLike");
    if (!node->Is("Identity") && !(is_cast && node->inputs[0].dtype() == value.dtype())) break;
    value = node->inputs[0];
  }
  return value;
}

size_t OutputIndex(Value value) {
  const Values& outputs = Producer(value)->outputs;
  return std::ranges::find(outputs, value.def(), &Value::def) - outputs.begin();
}

bool AnyPoisoned(const Values& values) {
  return std::ranges::any_of(values, [](Value value) { return value && value.def()->poisoned; });
}

std::vector<const Graph*> Subgraphs(const Node& node) {
  std::vector<const Graph*> graphs;
  if (node.has_no_subgraphs) return graphs;
  for (const auto& [name, attribute] : node.attributes) {
    if (const auto* graph = std::get_if<const Graph*>(&attribute.content)) graphs.push_back(*graph);
  }
  return graphs;
}

const Graph& Subgraph(const Node& node, const char* attribute) {
  return *std::get<const Graph*>(node.attributes.at(attribute).content);
}

Values Dependencies(const Node& node) {
  Values values;
  values.reserve(node.inputs.size());
  std::ranges::copy_if(node.inputs, std::back_inserter(values),
                       [](Value value) { return static_cast<bool>(value); });
  for (const Graph* graph : Subgraphs(node)) {
    values.insert(values.end(), graph->captures.begin(), graph->captures.end());
  }
  return values;
}

std::vector<const Node*> TopologicalOrder(const Values& roots, const Graph* scope,
                                          size_t first_id) {
  struct Frame {
    const Node* node = nullptr;
    std::span<const Value> pending;
  };
  const auto root = std::ranges::find_if(roots, &Value::operator bool);
  if (root == roots.end()) return {};
  const size_t walk = root->arena()->NewWalk();
  std::vector<const Node*> order;
  std::vector<Values> with_captures;  // What the frames of nodes with subgraphs point into.
  std::vector<Frame> stack = {{nullptr, roots}};
  while (!stack.empty()) {
    Frame& top = stack.back();
    if (top.pending.empty()) {
      if (top.node != nullptr) order.push_back(top.node);
      stack.pop_back();
      continue;
    }
    const Node* node = Producer(top.pending.front());
    top.pending = top.pending.subspan(1);
    if (node != nullptr && node->scope == scope && node->id >= first_id &&
        std::exchange(node->last_walk, walk) != walk) {
      stack.push_back({node, node->has_no_subgraphs
                                 ? node->inputs
                                 : with_captures.emplace_back(Dependencies(*node))});
    }
  }
  return order;
}

std::vector<const Node*> AllNodes(const Values& roots, const Graph* scope, size_t first_id) {
  std::vector<const Node*> nodes;
  for (const Node* node : TopologicalOrder(roots, scope, first_id)) {
    for (const Graph* graph : Subgraphs(*node)) {
      std::ranges::copy(AllNodes(graph->outputs, graph), std::back_inserter(nodes));
    }
    nodes.push_back(node);
  }
  return nodes;
}

bool IsRandom(const Node& node) {
  if (node.Is("Dropout")) {
    const Value training = View(node).x(2);
    return training && training.constant_scalar() != 0;
  }
  return node.domain.empty() &&
         (node.op_type.starts_with("Random") || node.Is("Bernoulli") || node.Is("Multinomial"));
}

void TrackContents(Value weight) {
  const Tensor& tensor = *weight.def()->tensor;
  const int64_t count = ElementCount(tensor.dims).value_or(kMaxTrackedElements + 1);
  if (!tensor.has_data || !IsNumeric(tensor.dtype) || count > kMaxTrackedElements) return;
  absl::StatusOr<Contents> contents = ReadElements(tensor, count);
  weight.arena()->faults().Add(contents.status());
  if (contents.ok()) weight.def()->contents = *std::move(contents);
}

const std::optional<Contents>& BakeContents(Value value) {
  static const std::optional<Contents> kNothing;
  if (!value) return kNothing;
  for (Values pending = {value}; !pending.empty();) {
    ValueDef* def = pending.back().def();
    pending.pop_back();
    if (def == nullptr || !def->contents || std::exchange(def->baked, true)) continue;
    if (def->producer != nullptr && !def->producer->Is("Shape") && !def->producer->Is("Size")) {
      std::ranges::copy(def->producer->inputs, std::back_inserter(pending));
    }
  }
  return value.def()->contents;
}

std::string OperatorName(const Node& node) {
  return Printable(node.domain.empty() ? node.op_type : Text(node.domain, ".", node.op_type));
}

std::string Describe(const Node& node) {
  if (node.generated) return OperatorName(node);
  return Text("node ", Quote(node.name), " (", OperatorName(node), ")");
}

std::string Describe(Value value) {
  if (!value) return "nothing";
  const std::string& name = value.def()->name;
  return name.empty() ? ToString(value.type()) : Text(Quote(name), " (", value.type(), ")");
}

}  // namespace onnxgrad
