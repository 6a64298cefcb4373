#include "export/editor.h"

#include <algorithm>

#include "checkpoint/origin.h"
#include "ir/proto.h"
#include "onnx_io/proto_walk.h"
#include "onnxgrad/blocks.h"

namespace onnxgrad {
namespace {

// Before this IR version, every initializer is listed as an input, and none can be overridden.
constexpr int64_t kFirstWithOverrides = 4;

// A linear model may hold more coefficients than it reads, so the list keeps its length.
absl::Status Overwrite(const Tensor& tensor, onnx::AttributeProto& list) {
  ASSIGN_OR_RETURN(const Contents elements,
                   ReadElements(tensor, ElementCount(tensor.dims).value_or(0)));
  for (int i = 0; i < std::ssize(elements); ++i) {
    const auto real = static_cast<float>(elements[i].real.value_or(0));
    const int64_t integer = elements[i].integer.constant().value_or(0);
    if (list.type() == onnx::AttributeProto::FLOAT) list.set_f(real);
    if (list.type() == onnx::AttributeProto::INT) list.set_i(integer);
    if (i < list.floats_size()) list.set_floats(i, real);
    if (i < list.ints_size()) list.set_ints(i, integer);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Editor::Import() {
  onnx::GraphProto& main = *file_->mutable_proto().mutable_graph();
  ForEachGraph(main, std::bind_front(&Editor::IndexGraph, this));
  const auto on_value = [this](const onnx::GraphProto& graph, const std::string& name,
                               Value value) { IndexValue(graphs_.at(&graph), name, value); };
  absl::StatusOr<ImportedModel> model = ImportModel(arena_, file_, {.on_value = on_value});
  if (!model.ok())
    return Obstacle("the original cannot be read without options (", model.status().message(), ")");
  imported_ = *std::move(model);
  for (const Port& input : imported_.inputs) IndexValue(graphs_.at(&main), input.name, input.value);
  return absl::OkStatus();
}

void Editor::IndexGraph(onnx::GraphProto& graph, const onnx::GraphProto* outer) {
  GraphIndex& index = graphs_[&graph] = {&graph, outer};
  for (const onnx::ValueInfoProto& input : graph.input()) taken_names_.insert(input.name());
  for (onnx::TensorProto& tensor : *graph.mutable_initializer()) {
    index.initializers[tensor.name()] = &tensor;
    taken_names_.insert(tensor.name());
  }
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    for (const std::string& output : node.output()) index.producers[output] = &node;
    taken_names_.insert(node.output().begin(), node.output().end());
    taken_names_.insert(node.name());
  }
}

void Editor::IndexValue(const GraphIndex& graph, const std::string& name, Value value) {
  names_.emplace(value.def(), std::pair(&graph, name));
  const TensorPtr& tensor = value.def()->tensor;
  if (graph.initializers.contains(name)) {
    weights_[name].push_back({tensor, graph.initializers.at(name)});
    return;
  }
  if (!graph.producers.contains(name)) {
    if (tensor != nullptr) attribute_weights_.push_back(value);
    return;
  }
  onnx::NodeProto& node = *graph.producers.at(name);
  for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
    if (node.op_type() == "Constant" && tensor != nullptr) {
      weights_[name].push_back(
          {tensor, attribute.has_t() ? attribute.mutable_t() : nullptr, &attribute});
    }
    for (const Value weight : attribute_weights_) {
      if (attribute.name() == (weight.rank() == 2 ? "coefficients" : "intercepts"))
        weights_[weight.def()->name].push_back({weight.def()->tensor, nullptr, &attribute});
    }
  }
  attribute_weights_.clear();
}

absl::StatusOr<TensorPtr> Editor::Weight(const std::string& name) const {
  if (!HasWeight(name)) return Obstacle("the original has no weight ", Quote(name));
  const std::vector<StoredWeight>& copies = weights_.at(name);
  const TensorPtr& first = copies.front().tensor;
  for (const StoredWeight& copy : copies) {
    if (copy.tensor == first) continue;
    ASSIGN_OR_RETURN(const std::string one, Fingerprint({{name, first}}));
    ASSIGN_OR_RETURN(const std::string other, Fingerprint({{name, copy.tensor}}));
    if (one != other) return Obstacle("the original has several weights named ", Quote(name));
  }
  return first;
}

absl::Status Editor::SetWeight(const std::string& name, const TensorPtr& tensor) {
  ASSIGN_OR_RETURN(const TensorPtr old, Weight(name));
  if (old->dtype != tensor->dtype || old->dims != tensor->dims)
    return Obstacle(Quote(name), " is ", TypeOf(*old), " in the original, not ", TypeOf(*tensor));
  for (StoredWeight& copy : weights_.at(name)) {
    copy.tensor = tensor;
    if (copy.proto != nullptr) {
      replaced_.tensors[copy.proto] = tensor;
    } else if (tensor->dtype == DType::kFloat32) {
      replaced_.floats[copy.list] = tensor;
    } else {
      RETURN_IF_ERROR(Overwrite(*tensor, *copy.list));
    }
  }
  return absl::OkStatus();
}

std::string Editor::UnusedName(const std::string& wanted) {
  std::string name = wanted;
  for (int number = 1; !taken_names_.insert(name).second; ++number)
    name = Text(wanted, "_", number);
  return name;
}

void Editor::ListAsInput(const std::string& name, const Type& type) {
  auto& inputs = *file_->mutable_proto().mutable_graph()->mutable_input();
  const auto listed = std::ranges::find(inputs, name, &onnx::ValueInfoProto::name);
  onnx::ValueInfoProto& input = listed == inputs.end() ? *inputs.Add() : *listed;
  input.set_name(name);
  *input.mutable_type() = TypeToProto(type);
}

std::string Editor::AddWeight(const std::string& wanted, const TensorPtr& tensor) {
  onnx::GraphProto& main = *file_->mutable_proto().mutable_graph();
  std::string name = UnusedName(wanted);
  onnx::TensorProto& proto = *main.add_initializer() = TensorHeader(*tensor, name);
  graphs_.at(&main).initializers[name] = &proto;
  replaced_.tensors[&proto] = tensor;
  if (file_->proto().ir_version() < kFirstWithOverrides) ListAsInput(name, TypeOf(*tensor));
  return name;
}

absl::Status Editor::MakeOverridable(const std::string& name, const Type& type) {
  onnx::ModelProto& model = file_->mutable_proto();
  if (!graphs_.at(&model.graph()).initializers.contains(name))
    return Obstacle(Quote(name), " has changed, but is no initializer of the main graph");
  model.set_ir_version(std::max(model.ir_version(), kFirstWithOverrides));
  ListAsInput(name, type);
  return absl::OkStatus();
}

std::optional<Editor::Site> Editor::SiteOf(const Node& node) const {
  for (auto [entry, end] = names_.equal_range(node.outputs[0].def()); entry != end; ++entry) {
    const auto& [graph, name] = entry->second;
    const auto producer = graph->producers.find(name);
    if (producer != graph->producers.end() && producer->second->op_type() == node.op_type)
      return Site{graph->graph, producer->second};
  }
  return std::nullopt;
}

std::string Editor::NameOf(Value value, const onnx::GraphProto& graph) const {
  for (auto [entry, end] = names_.equal_range(value.def()); entry != end; ++entry) {
    for (const onnx::GraphProto* at = &graph; at != nullptr; at = graphs_.at(at).outer) {
      if (entry->second.first->graph == at) return entry->second.second;
    }
  }
  return "";
}

onnx::NodeProto& Editor::AddNode(const Site& next, const std::string& op_type,
                                 const std::vector<std::string>& inputs,
                                 const std::string& wanted) {
  onnx::NodeProto& node = InsertNode(*next.graph->mutable_node(), *next.node);
  node.set_op_type(op_type);
  node.set_name(UnusedName(wanted));
  node.mutable_input()->Add(inputs.begin(), inputs.end());
  node.add_output(node.name());
  return node;
}

void Editor::ForgetDroppedNames() {
  taken_names_.clear();
  graphs_.clear();
  ForEachGraph(*file_->mutable_proto().mutable_graph(), std::bind_front(&Editor::IndexGraph, this));
  const std::vector<onnx::TensorProto*> tensors = AllTensors(file_->mutable_proto());
  std::set<const void*> alive(tensors.begin(), tensors.end());
  ForEachNodeList(file_->mutable_proto(), [&alive](const NodeProtos& nodes) {
    for (const onnx::NodeProto& node : nodes)
      alive.insert(node.attribute().pointer_begin(), node.attribute().pointer_end());
  });
  const auto is_dropped = [&alive](const auto& entry) { return !alive.contains(entry.first); };
  std::erase_if(replaced_.tensors, is_dropped);
  std::erase_if(replaced_.floats, is_dropped);
}

absl::StatusOr<std::pair<std::string, Type>> Editor::AddBlock(
    const BlockInputs& inputs, const BlockBody& body, const std::string& prefix,
    const std::function<onnx::NodeProto&()>& new_node) {
  std::map<std::string, std::string> names;  // From the block's to the model's.
  BlockInputs numbered;
  for (const auto& [name, type] : inputs)
    names[numbered.emplace_back(Text("input", numbered.size()), type).first] = name;
  const absl::StatusOr<std::string> built = BuildModel(numbered, body, imported_.opset);
  if (!built.ok()) return Obstacle(built.status().message());
  ASSIGN_OR_RETURN(const ModelFile::Ptr block, ModelFile::FromBytes(*built));

  const onnx::GraphProto& graph = block->proto().graph();
  for (const onnx::TensorProto& proto : graph.initializer()) {
    ASSIGN_OR_RETURN(const TensorPtr tensor, block->Locate(proto, proto.name()));
    names[proto.name()] = AddWeight(prefix + proto.name(), tensor);
  }
  for (const onnx::NodeProto& original : graph.node()) {
    onnx::NodeProto& node = new_node() = original;
    node.clear_doc_string();
    node.set_name(UnusedName(prefix + node.op_type()));
    for (std::string& name : *node.mutable_input()) name = names[name];
    for (std::string& name : *node.mutable_output())
      name = names.emplace(name, node.name()).first->second;
  }
  return std::pair(names[graph.output(0).name()], TypeFromProto(graph.output(0).type()));
}

absl::StatusOr<std::string> Editor::InsertBlock(const Site& next, const BlockInputs& inputs,
                                                const BlockBody& body, const std::string& prefix) {
  const auto before_site = [&next]() -> onnx::NodeProto& {
    return InsertNode(*next.graph->mutable_node(), *next.node);
  };
  ASSIGN_OR_RETURN(const auto result, AddBlock(inputs, body, prefix, before_site));
  return result.first;
}

absl::StatusOr<Type> Editor::AppendBlock(const BlockInputs& inputs, const BlockBody& body,
                                         const std::string& prefix, const std::string& output) {
  onnx::GraphProto& main = *file_->mutable_proto().mutable_graph();
  const auto at_end = [&main]() -> onnx::NodeProto& { return *main.add_node(); };
  ASSIGN_OR_RETURN(const auto result, AddBlock(inputs, body, prefix, at_end));
  if (!taken_names_.insert(output).second) RenameValue(main, output, UnusedName(output));
  RenameValue(main, result.first, output);
  return result.second;
}

}  // namespace onnxgrad
