#include "onnx_io/graph_reader.h"

#include <algorithm>
#include <utility>

#include "base/dim.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "blocks/expansions/ml_predictors.h"
#include "blocks/nodes.h"
#include "ir/schema.h"
#include "onnx_io/expand.h"
#include "onnx_io/lift.h"
#include "shape/inference.h"

namespace onnxgrad {
namespace {

using onnx::AttributeProto;

bool IsFullyKnown(Value value) {
  return value.has_rank() && std::ranges::all_of(value.shape(), IsResolved);
}

// Whether a condition follows from shapes, as where an exporter tests a size before a Squeeze. The
// other branch of such an If is often invalid for these shapes.
std::optional<bool> DecidedByShapes(Value condition) {
  constexpr size_t kMostSteps = 64;
  bool reads_shape = false;
  Values pending = {condition};
  for (size_t i = 0; i < std::min(pending.size(), kMostSteps) && !reads_shape; ++i) {
    const Node* node = Producer(pending[i]);
    if (node == nullptr || !pending[i].def()->contents) continue;
    reads_shape = node->Is("Shape") || node->Is("Size");
    pending.insert(pending.end(), node->inputs.begin(), node->inputs.end());
  }
  const std::optional<double> decided = reads_shape ? condition.constant_scalar() : std::nullopt;
  return decided ? std::optional(*decided != 0) : std::nullopt;
}

// These mix quantization scales with real weights among their inputs. Once they are expanded, the
// choice of parameters sees which is which.
bool HidesScales(const Node& node) {
  return node.IsMicrosoft("DynamicQuantizeLSTM") || node.IsMicrosoft("QAttention") ||
         node.IsMicrosoft("QEmbedLayerNormalization") || node.IsMicrosoft("QGemm");
}

Type WithoutAxes(Type type, const Ints& axes) {
  for (int64_t axis : axes) {
    if (!type.shape) break;
    if (axis < 0) axis += std::ssize(*type.shape);
    if (axis < 0 || axis >= std::ssize(*type.shape)) return TensorType(type.dtype, std::nullopt);
    type.shape->erase(type.shape->begin() + axis);
  }
  return type;
}

// What the inputs of a Scan's body hold. Before opset 9, every input has a batch axis as well.
std::vector<Type> ScanBodyTypes(const NodeView& n) {
  const bool batched = n.node().opset < 9;
  const int64_t states =
      std::ssize(n.inputs()) - std::clamp<int64_t>(n.Int("num_scan_inputs"), 0, 1 << 20);
  const Ints axes = n.IntList("scan_input_axes");
  std::vector<Type> types;
  for (int64_t i = batched ? 1 : 0; i < std::ssize(n.inputs()); ++i) {
    Ints dropped;
    if (batched) dropped.push_back(0);
    if (i >= states) dropped.push_back(i - states < std::ssize(axes) ? axes[i - states] : 0);
    types.push_back(WithoutAxes(n.x(i).type(), dropped));
  }
  return types;
}

}  // namespace

GraphReader::Source::Source(ModelFile::Ptr model_file, ImportOptions import_options)
    : file(std::move(model_file)), options(std::move(import_options)), functions(file->proto()) {}

void GraphReader::Define(NameScope& scope, const std::string& name, Value value) {
  if (name.empty()) return;
  if (!scope.values.emplace(name, value).second) {
    arena_.Fail(Text("the value ", Quote(name), " is defined twice. Rename one of the two."));
  }
  if (call_attributes_ != nullptr || !value) return;
  // A shared literal, or a value that passes through a function, keeps what name it has.
  if (Producer(value) != nullptr && value.def()->name.empty()) value.def()->name = name;
  if (source_->options.on_value) source_->options.on_value(*scope.graph, name, value);
}

Value GraphReader::Lookup(const NameScope& scope, const std::string& name) {
  if (name.empty()) return {&arena_, nullptr};
  for (const NameScope* at = &scope; at != nullptr; at = at->outer) {
    if (const auto found = at->values.find(name); found != at->values.end()) return found->second;
  }
  constexpr size_t kMostSuggestions = 10;
  std::vector<std::string> known;
  if (arena_.faults().size() < kMostSuggestions) {
    for (const auto& [candidate, value] : scope.values) known.push_back(candidate);
  }
  return arena_.Fail(Text("no input, initializer or node defines the value ", Quote(name), ".",
                          DidYouMean(name, known)));
}

Value GraphReader::ReadInitializer(const onnx::TensorProto& proto, const NameScope& scope) {
  Value& weight = source_->weights[&proto];
  if (weight) return weight;
  const absl::StatusOr<TensorPtr> tensor = source_->file->Locate(proto, proto.name());
  arena_.faults().Add(tensor.status());
  if (!tensor.ok()) return weight = arena_.Poison();
  weight = arena_.NewWeight(*tensor, proto.name());
  // What may be a parameter is not read before the parameters are chosen.
  if (!IsFloat(weight.dtype()) || weight.rank() == 0) TrackContents(weight);

  Metadata metadata;
  for (const auto& entry : proto.metadata_props()) metadata[entry.key()] = entry.value();
  if (const auto info = scope.declared.find(proto.name()); info != scope.declared.end()) {
    for (const auto& entry : info->second->metadata_props()) metadata[entry.key()] = entry.value();
  }
  source_->initializers.push_back({weight, std::move(metadata)});
  return weight;
}

Values GraphReader::ReadGraph(NameScope& scope) {
  const onnx::GraphProto& graph = *scope.graph;
  for (const auto* infos : {&graph.input(), &graph.value_info(), &graph.output()}) {
    for (const auto& info : *infos) scope.declared[info.name()] = &info;
  }
  for (const auto& sparse : graph.sparse_initializer()) {
    Define(scope, sparse.values().name(),
           arena_.Fail(Text("the initializer ", Quote(sparse.values().name()),
                            " is sparse. Store it as a dense tensor.")));
  }
  for (const auto& tensor : graph.initializer()) {
    Define(scope, tensor.name(), ReadInitializer(tensor, scope));
  }
  ReadNodes(graph.node(), scope, std::nullopt);
  Values outputs;
  for (const auto& output : graph.output()) {
    const Value value = Lookup(scope, output.name());
    outputs.push_back(value ? value : arena_.Fail("an output of a graph has no value"));
  }
  return outputs;
}

Values GraphReader::ReadFunction(const onnx::FunctionProto& function, const Values& inputs,
                                 const Attributes& attributes, const std::vector<bool>& wanted,
                                 const std::string& caller) const {
  const absl::StatusOr<Opsets> opsets = ReadOpsets(function.opset_import(), opsets_);
  if (!opsets.ok())
    return Values(wanted.size(), arena_.Fail(std::string(opsets.status().message())));
  if (std::ssize(inputs) > function.input_size() || std::ssize(wanted) > function.output_size()) {
    const std::string message = Text("the function ", Quote(function.name()), " has only ",
                                     Count(function.input_size(), "input"), " and ",
                                     Count(function.output_size(), "output"));
    return Values(wanted.size(), arena_.Fail(message));
  }
  GraphReader body(arena_, source_, *opsets);
  Attributes actual = attributes;
  body.call_attributes_ = &actual;
  body.caller_ = caller;
  for (const AttributeProto& fallback : function.attribute_proto()) {
    if (auto attribute = body.ReadAttribute(fallback, {}))
      actual.emplace(fallback.name(), *attribute);
  }
  NameScope scope;
  for (const auto& info : function.value_info()) scope.declared[info.name()] = &info;
  for (int i = 0; i < function.input_size(); ++i) {
    body.Define(scope, function.input(i),
                i < std::ssize(inputs) ? inputs[i] : Value(&arena_, nullptr));
  }
  std::vector<std::string> names;
  for (int i = 0; i < std::ssize(wanted); ++i) names.push_back(wanted[i] ? function.output(i) : "");
  body.ReadNodes(function.node(), scope, names);
  Values outputs;
  for (const std::string& name : names) outputs.push_back(body.Lookup(scope, name));
  return outputs;
}

void GraphReader::ReadNodes(const NodeProtos& nodes, NameScope& scope,
                            const std::optional<std::vector<std::string>>& wanted) {
  const auto order = SortNodes(nodes, wanted);
  if (order.ok() && source_->nodes_read <= kMaxModelNodes) {
    source_->nodes_read += order->size();
    if (source_->nodes_read > kMaxModelNodes) {
      arena_.faults().Add(
          OverLimit("settling the shapes of the model's nested loops takes more than ",
                    Count(kMaxModelNodes, "node"), ". Nest them less deeply."));
    }
  }
  arena_.faults().Add(order.status());
  if (!order.ok() || source_->nodes_read > kMaxModelNodes) {
    for (const onnx::NodeProto& node : nodes) {
      for (const std::string& name : node.output()) scope.values.emplace(name, arena_.Poison());
    }
    return;
  }
  for (const onnx::NodeProto* node : *order) {
    Values outputs = ReadNode(*node, scope);
    if (AnyPoisoned(outputs)) outputs.assign(node->output_size(), arena_.Poison());
    for (int i = 0; i < node->output_size() && i < std::ssize(outputs); ++i) {
      Define(scope, node->output(i), outputs[i]);
    }
  }
}

std::optional<Attribute> GraphReader::ReadAttribute(const AttributeProto& proto, const Node& node) {
  if (!proto.ref_attr_name().empty() && call_attributes_ != nullptr) {
    const auto actual = call_attributes_->find(proto.ref_attr_name());
    return actual == call_attributes_->end() ? std::nullopt : std::optional(actual->second);
  }
  if (proto.type() == AttributeProto::GRAPH) return std::nullopt;
  if (proto.type() != AttributeProto::TENSOR) return PlainAttributeFromProto(proto);
  absl::StatusOr<TensorPtr> tensor = source_->file->Locate(proto.t(), node.name);
  if (tensor.ok() && !node.Is("Constant")) {
    const absl::StatusOr<std::string> data = (*tensor)->data.Read();
    Tensor loaded = **tensor;
    loaded.data = Bytes(data.value_or(""));
    tensor =
        data.ok() ? absl::StatusOr<TensorPtr>(std::make_shared<Tensor>(loaded)) : data.status();
  }
  arena_.faults().Add(tensor.status());
  return tensor.ok() ? std::optional<Attribute>(*tensor) : std::nullopt;
}

Value GraphReader::ReadConstant(const Node& node) {
  const TensorPtr tensor = ConstantTensor(node);
  if (tensor == nullptr) {
    return arena_.Fail(Text(Describe(node), " must hold one dense tensor, number, string or list"));
  }
  const Value constant = arena_.NewWeight(tensor, "");
  TrackContents(constant);
  return constant;
}

Values GraphReader::ReadNode(const onnx::NodeProto& proto, NameScope& scope) {
  Node node{.domain = CanonicalDomain(proto.domain()), .op_type = proto.op_type()};
  node.generated = call_attributes_ != nullptr && caller_.empty();
  if (!node.generated) node.name = Text(caller_, caller_.empty() ? "" : "/", NodeName(proto));
  node.generated |= proto.doc_string() == kLibraryNodeMark;
  const auto opset = opsets_.find(node.domain);
  node.opset = opset == opsets_.end() ? 1 : opset->second;

  const size_t faults = arena_.faults().size();
  {
    const Arena::Origin origin(arena_, "", [&node] { return Describe(node); });
    if (node.domain.empty() && opset == opsets_.end())
      arena_.Fail("the model imports no opset of ai.onnx");
    if (node.domain == kInternalDomain) arena_.Fail("its domain is reserved");
    for (const std::string& name : proto.input()) node.inputs.push_back(Lookup(scope, name));
    for (const AttributeProto& attribute : proto.attribute()) {
      if (auto read = ReadAttribute(attribute, node))
        node.attributes.emplace(attribute.name(), *read);
    }
  }
  if (arena_.faults().size() > faults || AnyPoisoned(node.inputs)) return {arena_.Poison()};
  if (source_->options.before_node && call_attributes_ == nullptr)
    source_->options.before_node(*scope.graph, proto, node);

  if (node.Is("Constant")) {
    const Value constant = ReadConstant(node);
    if (call_attributes_ == nullptr && proto.output_size() == 1 && !AnyPoisoned({constant})) {
      constant.def()->name = proto.output(0);
      source_->constants.push_back(constant);
    }
    return {constant};
  }
  const std::optional<bool> taken =
      node.Is("If") ? DecidedByShapes(NodeView(&arena_, &node).x()) : std::nullopt;
  for (const AttributeProto& attribute : proto.attribute()) {
    if (attribute.type() != AttributeProto::GRAPH || !attribute.ref_attr_name().empty()) continue;
    if (!taken) {
      node.attributes.emplace(attribute.name(), ReadBody(node, attribute.g(), scope));
    } else if (attribute.name() == (*taken ? "then_branch" : "else_branch")) {
      NameScope branch{.outer = &scope, .graph = &attribute.g()};
      return ReadGraph(branch);
    }
  }
  if (const onnx::FunctionProto* function = source_->functions.Find(proto)) {
    return ReadCall(std::move(node), *function, proto.output_size());
  }
  const Values outputs = ReadOperator(std::move(node), proto, scope);
  const Node* added = Producer(outputs[0]);
  if (added == nullptr || added->domain.empty() || KeepsWhole(*added)) return outputs;
  // A function's attributes may differ from call to call, so there they stay constants.
  if (IsLinearModel(*added) && call_attributes_ == nullptr)
    return ReadLinearModel(*added, proto, scope);
  return HidesScales(*added) ? TryExpand(*added).value_or(outputs) : outputs;
}

bool GraphReader::KeepsWhole(const Node& node) const {
  const auto& keeps_call = source_->options.keeps_call;
  return keeps_call && keeps_call(node.domain, node.op_type);
}

std::string GraphReader::UnusedName(const std::string& wanted, const NameScope& scope) const {
  absl::flat_hash_set<std::string_view> taken;
  for (const Initializer& weight : source_->initializers) taken.insert(weight.value.def()->name);
  for (const NameScope* at = &scope; at != nullptr; at = at->outer) {
    for (const auto& [name, value] : at->values) taken.insert(name);
    for (const onnx::NodeProto& node : at->graph->node())
      taken.insert(node.output().begin(), node.output().end());
  }
  std::string name = wanted;
  for (int number = 1; taken.contains(name); ++number) name = Text(wanted, "_", number);
  return name;
}

// The weights among its attributes become initializers, so that they can train.
Values GraphReader::ReadLinearModel(const Node& node, const onnx::NodeProto& proto,
                                    NameScope& scope) {
  const Arena::Origin origin(arena_, node.name, [&node] { return Describe(node); });
  Values& weights = source_->attribute_weights[&proto];
  if (weights.empty()) {
    weights = LinearWeights(View(node));
    if (AnyPoisoned(weights)) return weights;
    for (const Value weight : weights) {
      std::string& name = weight.def()->name;
      name = UnusedName(Text(proto.name().empty() ? node.op_type : node.name, ".", name), scope);
      Define(scope, name, weight);
      source_->initializers.push_back({weight});
    }
  }
  return LinearModel(View(node), weights);
}

Values GraphReader::ReadCall(Node node, const onnx::FunctionProto& function, size_t output_count) {
  const auto inline_body = [reader = GraphReader(arena_, source_, opsets_), &function,
                            output_count](const NodeView& n) {
    return reader.ReadFunction(function, n.inputs(), n.attributes(),
                               std::vector<bool>(output_count, true),
                               n.node().generated ? "" : n.node().name);
  };
  Values outputs = inline_body(NodeView(&arena_, &node));
  if (AnyPoisoned(outputs) || outputs.empty() || !KeepsWhole(node)) return outputs;
  std::vector<Type> types;
  for (const Value output : outputs) types.push_back(output.type());
  node.call = inline_body;
  return arena_.NewNode(std::move(node), std::move(types))->outputs;
}

Values GraphReader::ReadOperator(Node node, const onnx::NodeProto& proto, const NameScope& scope) {
  size_t count = proto.output_size();
  const Schema* schema = arena_.schemas().Find(node);
  while (count > 1 && proto.output(static_cast<int>(count) - 1).empty() &&
         (schema == nullptr || schema->IsOptionalOutput(count - 1))) {
    --count;
  }
  const std::string op_type = node.op_type;
  Values outputs = AddLifted(arena_, std::move(node), count);
  const Node* added = Producer(outputs[0]);
  if (added == nullptr || added->op_type != op_type || HasShapeRule(*added)) {
    return outputs;
  }
  count = std::min(count, outputs.size());
  for (size_t i = 0; i < count; ++i) {
    outputs[i].def()->omitted = proto.output(static_cast<int>(i)).empty() &&
                                (schema == nullptr || schema->IsOptionalOutput(i));
  }

  // What ONNX's inference leaves open may follow from an expansion. The file's own word counts
  // only where there is nothing else, since it is often stale.
  const auto is_settled = [](Value output) {
    return output.def()->omitted || IsFullyKnown(output);
  };
  const std::optional<Values> expanded =
      std::ranges::all_of(outputs, is_settled) ? std::nullopt : TryExpand(*added);
  for (size_t i = 0; i < count; ++i) {
    Type& type = outputs[i].def()->type;
    const auto declared = scope.declared.find(proto.output(static_cast<int>(i)));
    if (expanded) type = BothTypes(type, (*expanded)[i].type());
    if (!type.shape && declared != scope.declared.end()) {
      type = BothTypes(type, TypeFromProto(declared->second->type(), source_->read_dim));
    }
    if (const Value first = View(*added).x();
        !type.shape && arena_.shape_options().guess_output_rank && first.has_rank()) {
      type = BothTypes(type, TensorType(first.dtype(), Shape(first.rank())));
    }
    type = arena_.Identify(type);
  }
  return outputs;
}

const Graph* GraphReader::ReadSubgraph(const onnx::GraphProto& proto, const NameScope& outer,
                                       const std::vector<Type>& input_types, bool is_loop_body) {
  arena_.OpenGraph(is_loop_body && proto.input_size() > 0);
  NameScope scope{.outer = &outer, .graph = &proto};
  for (int i = 0; i < proto.input_size(); ++i) {
    const bool is_given = i < std::ssize(input_types) && IsTyped(input_types[i]);
    const Type type =
        is_given ? input_types[i] : TypeFromProto(proto.input(i).type(), source_->read_dim);
    Define(scope, proto.input(i).name(), arena_.AddGraphInput(type, proto.input(i).name()));
  }
  return arena_.CloseGraph(ReadGraph(scope));
}

const Graph* GraphReader::ReadBody(const Node& node, const onnx::GraphProto& proto,
                                   const NameScope& scope) {
  std::vector<Type> types;
  if (node.Is("Scan")) types = ScanBodyTypes(NodeView(&arena_, &node));
  if (node.Is("SequenceMap")) {
    for (const Value input : node.inputs) types.push_back(ElementType(input.type()));
  }
  if (!node.Is("Loop")) return ReadSubgraph(proto, scope, types, /*is_loop_body=*/false);

  for (const DType dtype : {DType::kInt64, DType::kBool}) {
    const int index = static_cast<int>(types.size());
    const bool is_list = index < proto.input_size() &&
                         proto.input(index).type().tensor_type().shape().dim_size() == 1;
    types.push_back(TensorType(dtype, Shape(is_list ? 1 : 0, 1)));
  }
  for (size_t i = 2; i < node.inputs.size(); ++i) types.push_back(node.inputs[i].type());
  // The carried values start with their first types, and lose what an iteration does not preserve.
  while (true) {
    const size_t faults = arena_.faults().size();
    const Graph* body = ReadSubgraph(proto, scope, types, /*is_loop_body=*/true);
    bool changed = false;
    for (size_t i = 2; i < types.size() && i <= body->outputs.size(); ++i) {
      const Type wider = EitherType(types[i], body->outputs[i - 1].type());
      changed |= wider.is_empty_sequence != types[i].is_empty_sequence ||
                 ToString(wider) != ToString(types[i]);
      types[i] = wider;
    }
    if (!changed || arena_.faults().size() > faults || AnyPoisoned(body->outputs)) return body;
  }
}

}  // namespace onnxgrad
