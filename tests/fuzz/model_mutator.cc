// Mutates a ModelProto by its structure, since a changed byte seldom gets past the parser.

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <random>

#include "onnx/defs/schema.h"
#include "tests/fuzz/model_parts.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace onnxgrad {
namespace {

using onnx::AttributeProto;
using onnx::TensorProto;

constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
constexpr int kTypeCount = TensorProto::DataType_ARRAYSIZE;

constexpr auto kExtremes = std::to_array<int64_t>(
    {kMost, kMost - 1, -kMost, -kMost - 1, kMost / 2 + 1, 1LL << 32, (1LL << 31) - 1, -(1LL << 31),
     1'000'000, 65536, 1000, 129, 128, 65, 64, -100});
constexpr auto kReals = std::to_array<float>(
    {0, 1, -1, 0.5, 2, 1.5, 1e-30, 1e10, 3e38, -3e38, std::numeric_limits<float>::infinity(),
     -std::numeric_limits<float>::infinity(), std::numeric_limits<float>::quiet_NaN()});
constexpr auto kDimNames =
    std::to_array({"n", "n", "m", "k", "n + 1", "2*n", "n - m", "n // 2", "?1", "", "\x1b"});
constexpr auto kValueNames = std::to_array({"", "", "", "loss", "target", "labels", "step",
                                            "learning_rate", "lazy_reset_grad", "x_grad", "x_next",
                                            "__metadata__", "val_1", "*", "[", "\x1b[2J", "\xff"});
constexpr auto kLocations =
    std::to_array({"weights", "./weights", "a/../weights", "absent", ".", ""});
constexpr auto kWords =
    std::to_array({"",           "none",       "sum",     "mean",          "add",
                   "mul",        "max",        "min",     "constant",      "reflect",
                   "edge",       "wrap",       "nearest", "linear",        "cubic",
                   "SAME_UPPER", "SAME_LOWER", "VALID",   "reverse",       "bidirectional",
                   "tanh",       "Relu",       "Affine",  "align_corners", "tf_crop_and_resize",
                   "not_larger", "CRD",        "ii->i",   "...i,...i",     "ij,jk->ik"});

class Mutator {
 public:
  Mutator(onnx::ModelProto& model, unsigned seed) : model_(model), random_(seed) {}

  void Mutate() {
    using Mutation = void (Mutator::*)(const ModelParts&);
    static constexpr auto kMutations = std::to_array<Mutation>({&Mutator::ChangeHeader,
                                                                &Mutator::ChangeOperator,
                                                                &Mutator::ChangeArity,
                                                                &Mutator::InsertNode,
                                                                &Mutator::RemoveNode,
                                                                &Mutator::Rewire,
                                                                &Mutator::Rename,
                                                                &Mutator::FeedConstant,
                                                                &Mutator::AddAttribute,
                                                                &Mutator::AddAttribute,
                                                                &Mutator::ChangeAttribute,
                                                                &Mutator::ChangeAttribute,
                                                                &Mutator::ChangeTensor,
                                                                &Mutator::ChangeElement,
                                                                &Mutator::ChangeElement,
                                                                &Mutator::ChangeDeclaration,
                                                                &Mutator::ChangeDeclaration,
                                                                &Mutator::WeightToInput,
                                                                &Mutator::ChangeFloatType,
                                                                &Mutator::Nest});
    do {
      const ModelParts parts(model_);
      if (parts.nodes.empty() || parts.names.empty()) {
        model_.mutable_graph()->add_node()->add_output("y");
      } else {
        (this->*Pick(kMutations))(parts);
      }
    } while (OneIn(2));
  }

 private:
  int Below(size_t count) { return static_cast<int>(random_() % count); }
  bool OneIn(size_t count) { return Below(count) == 0; }
  template <typename List>
  auto Pick(List& list) -> decltype(list[0]) {
    return list[Below(list.size())];
  }

  int64_t Integer() { return OneIn(6) ? Pick(kExtremes) : OneIn(2) ? Below(3) : Below(12) - 4; }
  std::string FreshName() { return "v" + std::to_string(Below(100000)); }

  // Drops, appends or replaces an element.
  void Edit(auto& list, auto element) {
    if (list.empty() || OneIn(6)) {
      list.Add(std::move(element));
    } else if (OneIn(6)) {
      list.erase(list.begin() + Below(list.size()));
    } else {
      Pick(list) = std::move(element);
    }
  }

  const onnx::OpSchema& AnySchema() {
    static const std::vector<onnx::OpSchema> kSchemas = onnx::OpSchemaRegistry::get_all_schemas();
    return Pick(kSchemas);
  }

  void ChangeHeader(const ModelParts& /*parts*/) {
    if (OneIn(2) || model_.opset_import().empty()) {
      model_.set_model_version(static_cast<int64_t>(random_()));
    } else {
      Pick(*model_.mutable_opset_import()).set_version(OneIn(20) ? Integer() : 7 + Below(22));
    }
  }

  // Gives the node another operator, and as much of what that needs as chance allows.
  void SetOperator(onnx::NodeProto& node, const ModelParts& parts) {
    const onnx::OpSchema& schema = AnySchema();
    node.set_op_type(schema.Name());
    node.set_domain(schema.domain());
    node.clear_attribute();
    while (node.input_size() > schema.max_input()) node.mutable_input()->RemoveLast();
    while (node.input_size() < schema.min_input()) {
      node.add_input(OneIn(2) ? NewConstant() : AnyName(parts));
    }
    for (const auto& [name, formal] : schema.attributes()) {
      if (formal.required) SetAttribute(node, name, formal.type);
    }
  }

  // From the graphs' own lists, which a change to a node leaves valid.
  std::string AnyName(const ModelParts& parts) {
    const onnx::GraphProto& graph = *parts.graphs[0];
    if (!graph.initializer().empty() && OneIn(2)) return Pick(graph.initializer()).name();
    return graph.input().empty() ? NewConstant() : Pick(graph.input()).name();
  }

  void ChangeOperator(const ModelParts& parts) { SetOperator(*Pick(parts.nodes), parts); }

  void ChangeArity(const ModelParts& parts) {
    onnx::NodeProto& node = *Pick(parts.nodes);
    if (OneIn(3)) {
      Edit(*node.mutable_output(), OneIn(3) ? "" : FreshName());
    } else if (OneIn(2)) {
      node.add_input(OneIn(3) ? "" : OneIn(2) ? NewConstant() : *Pick(parts.names));
    } else if (!node.input().empty()) {
      node.mutable_input()->RemoveLast();
    }
  }

  void InsertNode(const ModelParts& parts) {
    onnx::GraphProto& graph = *Pick(parts.graphs);
    if (graph.node().empty()) return;
    onnx::NodeProto& before = Pick(*graph.mutable_node());
    if (before.output().empty()) return;
    onnx::NodeProto& node = *graph.add_node();
    node.add_output(before.output(0));
    before.set_output(0, FreshName());
    node.add_input(before.output(0));
    SetOperator(node, parts);
  }

  void RemoveNode(const ModelParts& parts) {
    auto& nodes = *Pick(parts.graphs)->mutable_node();
    if (nodes.empty()) return;
    const auto node = nodes.begin() + Below(nodes.size());
    if (!node->input().empty() && !node->output().empty()) {
      Replace(parts, node->output(0), node->input(0));
    }
    nodes.erase(node);
  }

  void Rewire(const ModelParts& parts) { *Pick(parts.names) = OneIn(4) ? "" : *Pick(parts.names); }

  void Rename(const ModelParts& parts) { Replace(parts, *Pick(parts.names), Pick(kValueNames)); }

  static void Replace(const ModelParts& parts, const std::string& from, const std::string& to) {
    const std::array<std::string, 2> copies = {from, to};  // Both may be among the names.
    for (std::string* name : parts.names) {
      if (*name == copies[0]) *name = copies[1];
    }
  }

  // Mostly a scalar or a short list of int64, as axes, shapes and bounds are.
  void MakeTensor(TensorProto& tensor) {
    tensor.set_data_type(OneIn(8)   ? Below(kTypeCount)
                         : OneIn(3) ? TensorProto::FLOAT
                                    : TensorProto::INT64);
    for (int rank = OneIn(2) ? 1 : Below(4); rank > 0; --rank) tensor.add_dims(Below(5));
    Fill(tensor);
  }

  std::string Element(int type) {
    const auto bytes = [](auto number, size_t width) {
      return std::string(reinterpret_cast<const char*>(&number), width);
    };
    switch (type) {
        // clang-format off
      case TensorProto::FLOAT: return bytes(Pick(kReals), 4);
      case TensorProto::DOUBLE: return bytes(double{Pick(kReals)}, 8);
      case TensorProto::INT64: case TensorProto::UINT64: return bytes(Integer(), 8);
      case TensorProto::INT32: case TensorProto::UINT32: return bytes(Integer(), 4);
      case TensorProto::INT16: case TensorProto::UINT16:
      case TensorProto::FLOAT16: case TensorProto::BFLOAT16: return bytes(Integer(), 2);
      default: return bytes(Integer(), 1);
        // clang-format on
    }
  }

  // Gives the tensor as much data as its dims ask for, within reason.
  void Fill(TensorProto& tensor) {
    constexpr uint64_t kMostElements = 2048;
    uint64_t count = 1;
    for (const int64_t dim : tensor.dims()) count *= dim;
    std::string data;
    for (uint64_t i = 0; i < count && count <= kMostElements; ++i)
      data += Element(tensor.data_type());
    tensor.set_raw_data(data);
  }

  std::string NewConstant() {
    TensorProto& tensor = *model_.mutable_graph()->add_initializer();
    tensor.set_name(FreshName());
    MakeTensor(tensor);
    return tensor.name();
  }

  void FeedConstant(const ModelParts& parts) {
    Edit(*Pick(parts.nodes)->mutable_input(), NewConstant());
  }

  void SetAttribute(onnx::NodeProto& node, const std::string& name,
                    AttributeProto::AttributeType type) {
    auto& attributes = *node.mutable_attribute();
    const auto found =
        std::ranges::find(attributes, name, [](auto& other) { return other.name(); });
    AttributeProto& attribute = found == attributes.end() ? *attributes.Add() : *found;
    attribute.set_name(name);
    attribute.set_type(type);
    for (int edits = 1 + Below(4); edits > 0; --edits) EditAttribute(attribute, /*grow=*/true);
  }

  void EditAttribute(AttributeProto& attribute, bool grow) {
    if (grow && attribute.type() == AttributeProto::INTS) attribute.add_ints(1);
    switch (attribute.type()) {
        // clang-format off
      case AttributeProto::INT: attribute.set_i(Integer()); break;
      case AttributeProto::FLOAT: attribute.set_f(Pick(kReals)); break;
      case AttributeProto::STRING: attribute.set_s(Word(attribute.s())); break;
      case AttributeProto::INTS: Edit(*attribute.mutable_ints(), Integer()); break;
      case AttributeProto::FLOATS: Edit(*attribute.mutable_floats(), Pick(kReals)); break;
      case AttributeProto::STRINGS: Edit(*attribute.mutable_strings(), Word("")); break;
      case AttributeProto::TENSOR: attribute.clear_t(); MakeTensor(*attribute.mutable_t()); break;
      default: break;
        // clang-format on
    }
  }

  // libFuzzer's own mutation knows the strings that the code compares with.
  std::string Word(std::string text) {
    if (OneIn(2)) return Pick(kWords);
    const size_t size = text.size();
    text.resize(size + 24);
    text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
    return text;
  }

  void AddAttribute(const ModelParts& parts) {
    onnx::NodeProto& node = *Pick(parts.nodes);
    const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op_type(), 7 + Below(40));
    if (schema == nullptr || schema->attributes().empty()) return;
    const auto& [name, formal] =
        *std::next(schema->attributes().begin(), Below(schema->attributes().size()));
    SetAttribute(node, name, formal.type);
  }

  void ChangeAttribute(const ModelParts& parts) {
    if (parts.attributes.empty()) return;
    AttributeProto& attribute = *Pick(parts.attributes);
    if (OneIn(20)) attribute.set_type(static_cast<AttributeProto::AttributeType>(Below(15)));
    if (OneIn(40)) attribute.set_ref_attr_name(Pick(parts.attributes)->name());
    EditAttribute(attribute, /*grow=*/false);
    auto& others = *Pick(parts.nodes)->mutable_attribute();
    if (!others.empty() && OneIn(5)) others.erase(others.begin() + Below(others.size()));
  }

  void ChangeTensor(const ModelParts& parts) {
    if (parts.tensors.empty()) return;
    TensorProto& tensor = *Pick(parts.tensors);
    if (OneIn(30)) {
      tensor.set_data_location(TensorProto::EXTERNAL);
      auto& entry = *tensor.add_external_data();
      entry.set_key(OneIn(2) ? "location" : OneIn(2) ? "offset" : "length");
      entry.set_value(entry.key() == "location" ? Pick(kLocations) : std::to_string(Integer()));
    } else if (OneIn(5)) {
      tensor.set_data_type(Below(kTypeCount));
    } else {
      Edit(*tensor.mutable_dims(), OneIn(10) ? Integer() : Below(5));
    }
    Fill(tensor);
  }

  void ChangeElement(const ModelParts& parts) {
    if (parts.tensors.empty()) return;
    TensorProto& tensor = *Pick(parts.tensors);
    const std::string element = Element(tensor.data_type());
    if (const size_t count = tensor.raw_data().size() / element.size(); count > 0) {
      tensor.mutable_raw_data()->replace(Below(count) * element.size(), element.size(), element);
    } else if (!tensor.int64_data().empty()) {
      Pick(*tensor.mutable_int64_data()) = Integer();
    }
  }

  void ChangeDeclaration(const ModelParts& parts) {
    if (parts.declarations.empty()) return;
    onnx::TypeProto& type = *Pick(parts.declarations)->mutable_type();
    if (OneIn(20)) {
      const onnx::TypeProto element = type;
      *(OneIn(2) ? type.mutable_sequence_type()->mutable_elem_type()
                 : type.mutable_optional_type()->mutable_elem_type()) = element;
    } else if (OneIn(20)) {
      type.Clear();
    } else if (OneIn(10)) {
      type.mutable_tensor_type()->set_elem_type(Below(kTypeCount));
    } else if (OneIn(8)) {
      type.mutable_tensor_type()->clear_shape();
    } else {
      onnx::TensorShapeProto::Dimension dim;
      if (OneIn(2)) dim.set_dim_param(Pick(kDimNames));
      if (OneIn(2)) dim.set_dim_value(Integer());
      Edit(*type.mutable_tensor_type()->mutable_shape()->mutable_dim(), dim);
    }
  }

  // A float weight stays on the gradient's path, as a factor of the new input.
  void WeightToInput(const ModelParts& /*parts*/) {
    onnx::GraphProto& graph = *model_.mutable_graph();
    if (graph.initializer().empty()) return;
    const auto weight = graph.mutable_initializer()->begin() + Below(graph.initializer_size());
    onnx::ValueInfoProto& input = *graph.add_input();
    auto& type = *input.mutable_type()->mutable_tensor_type();
    type.set_elem_type(weight->data_type());
    for (const int64_t size : weight->dims()) {
      auto& dim = *type.mutable_shape()->add_dim();
      dim.set_dim_value(size);
      if (OneIn(3)) dim.set_dim_param(Pick(kDimNames));
    }
    if (weight->data_type() != TensorProto::FLOAT || OneIn(4)) {
      input.set_name(weight->name());
      graph.mutable_initializer()->erase(weight);
      return;
    }
    onnx::NodeProto& product = *graph.add_node();
    product.set_op_type("Mul");
    product.add_output(weight->name());
    input.set_name(FreshName());
    weight->set_name(FreshName());
    product.add_input(input.name());
    product.add_input(weight->name());
    std::ranges::fill(*weight->mutable_dims(), 1);
    Fill(*weight);
  }

  void ChangeFloatType(const ModelParts& parts) {
    const int to = OneIn(2)   ? TensorProto::FLOAT16
                   : OneIn(2) ? TensorProto::DOUBLE
                              : Below(kTypeCount);
    for (TensorProto* tensor : parts.tensors) {
      if (tensor->data_type() != TensorProto::FLOAT) continue;
      tensor->set_data_type(to);
      Fill(*tensor);
    }
    for (onnx::ValueInfoProto* declaration : parts.declarations) {
      if (declaration->type().tensor_type().elem_type() != TensorProto::FLOAT) continue;
      declaration->mutable_type()->mutable_tensor_type()->set_elem_type(to);
    }
  }

  // Moves a node into a function, or into both branches of an If.
  void Nest(const ModelParts& parts) {
    onnx::NodeProto& node = *Pick(parts.nodes);
    onnx::NodeProto inner = node;
    node.clear_attribute();
    if (OneIn(2)) {
      onnx::FunctionProto& function = *model_.add_functions();
      function.set_name(FreshName());
      *function.mutable_opset_import() = model_.opset_import();
      *function.mutable_input() = inner.input();
      *function.mutable_output() = inner.output();
      *function.add_node() = inner;
      node.set_op_type(function.name());
      return;
    }
    onnx::GraphProto branch;
    for (std::string& output : *inner.mutable_output()) {
      output = FreshName();
      branch.add_output()->set_name(output);
    }
    *branch.add_node() = inner;
    onnx::ValueInfoProto& condition = *model_.mutable_graph()->add_input();
    condition.set_name(FreshName());
    condition.mutable_type()->mutable_tensor_type()->set_elem_type(TensorProto::BOOL);
    condition.mutable_type()->mutable_tensor_type()->mutable_shape();
    node.set_op_type("If");
    node.clear_domain();
    node.clear_input();
    node.add_input(condition.name());
    for (const char* name : {"then_branch", "else_branch"}) {
      AttributeProto& attribute = *node.add_attribute();
      attribute.set_name(name);
      attribute.set_type(AttributeProto::GRAPH);
      *attribute.mutable_g() = branch;
    }
  }

  onnx::ModelProto& model_;
  std::mt19937_64 random_;
};

// Appends `second` to `first`, whose output takes the place of a weight.
void Chain(onnx::ModelProto& first, onnx::ModelProto second) {
  onnx::GraphProto& head = *first.mutable_graph();
  onnx::GraphProto& tail = *second.mutable_graph();
  if (head.output().empty() || tail.initializer().empty()) return;
  const std::string joint = tail.initializer(0).name();
  tail.mutable_initializer()->erase(tail.initializer().begin());
  const std::string suffix = "." + std::to_string(head.node_size());
  for (const ModelParts parts(second); std::string* name : parts.names) {
    if (!name->empty()) *name = *name == joint ? head.output(0).name() : *name + suffix;
  }
  head.clear_output();
  head.MergeFrom(tail);
  first.mutable_functions()->MergeFrom(second.functions());
}

// Zero, which libFuzzer takes as "no mutation", if the model does not fit.
size_t Store(const onnx::ModelProto& model, uint8_t* out, size_t max_size) {
  return model.SerializeToArray(out, static_cast<int>(max_size)) ? model.ByteSizeLong() : 0;
}

}  // namespace
}  // namespace onnxgrad

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  onnx::ModelProto model;
  if (seed % 8 != 0 && model.ParseFromArray(data, static_cast<int>(size))) {
    onnxgrad::Mutator(model, seed).Mutate();
    if (const size_t stored = onnxgrad::Store(model, data, max_size)) return stored;
  }
  return LLVMFuzzerMutate(data, size, max_size);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size,
                                            const uint8_t* second, size_t second_size, uint8_t* out,
                                            size_t max_size, unsigned /*seed*/) {
  onnx::ModelProto head;
  onnx::ModelProto tail;
  if (!head.ParseFromArray(first, static_cast<int>(first_size)) ||
      !tail.ParseFromArray(second, static_cast<int>(second_size))) {
    return 0;
  }
  onnxgrad::Chain(head, std::move(tail));
  return onnxgrad::Store(head, out, max_size);
}
