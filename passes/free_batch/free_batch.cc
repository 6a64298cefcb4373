#include "passes/free_batch/free_batch.h"

#include <algorithm>

#include "base/dim.h"
#include "base/dtype.h"
#include "ir/proto.h"
#include "onnx_io/import.h"
#include "onnx_io/proto_walk.h"
#include "passes/free_batch/examples.h"

namespace onnxgrad {
namespace {

// An operand into which the exporter has written the batch size.
struct Edit {
  const onnx::NodeProto* node;
  int operand;
  int64_t axis;
  int64_t rank;
  bool holds_sizes;  // Else it is a tensor for one example, which is to be repeated.
};

struct Batch {
  std::string input;  // The first one.
  std::string name = "batch";
  int64_t old_size = 1;
  bool was_fixed = true;
  std::set<std::string> inputs;
};

absl::StatusOr<Batch> FreeInputs(onnx::GraphProto& graph) {
  std::set<std::string> weights;
  for (const onnx::TensorProto& weight : graph.initializer()) weights.insert(weight.name());
  Batch batch;
  for (onnx::ValueInfoProto& input : *graph.mutable_input()) {
    const int rank = input.type().tensor_type().shape().dim_size();
    if (rank == 0 || weights.contains(input.name())) continue;
    auto& dim = *input.mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim(0);
    if (batch.input.empty()) {
      batch.input = input.name();
      batch.old_size = std::max<int64_t>(dim.dim_value(), 1);
      batch.was_fixed = dim.dim_value() > 0;
      if (!dim.dim_param().empty()) batch.name = dim.dim_param();
    } else if (dim.dim_param() != batch.name && (rank == 1 || dim.dim_value() != batch.old_size)) {
      continue;
    }
    dim.set_dim_param(batch.name);
    batch.inputs.insert(input.name());
  }
  if (batch.input.empty())
    return Refusal("`--free-batch`: no input declares a first axis, so no batch size is fixed.");
  ForEachGraph(graph, [](onnx::GraphProto& each, auto) {
    std::set<std::string> weights;
    for (const onnx::TensorProto& weight : each.initializer()) weights.insert(weight.name());
    // The dynamo exporter notes there which weights are parameters, and what they were made from.
    KeepIf(*each.mutable_value_info(), [&weights](const onnx::ValueInfoProto& info) {
      return weights.contains(info.name()) && info.metadata_props_size() > 0;
    });
  });
  return batch;
}

// Reads the model with a symbolic batch, and mends each operand as it comes to it.
class Reader {
 public:
  Reader(const ModelFile::Ptr& file, Batch batch) : file_(file), batch_(std::move(batch)) {}

  absl::StatusOr<ImportedModel> Read() {
    ImportOptions options;
    options.replace_inputs = [this](Ports& inputs) {
      for (const Port& port : inputs) {
        if (port.name == batch_.input) tracker_ = ExampleTracker((first_ = port.value).dim(0));
        if (batch_.inputs.contains(port.name)) tracker_.AddInput(port.value);
      }
      return std::map<std::string, Value>();
    };
    options.before_node = [this](const auto& graph, const onnx::NodeProto& proto, Node& node) {
      if (&graph != &file_->proto().graph()) return;
      first_new_node_ = arena_.node_count();
      Mend(proto, node);
    };
    options.on_value = [this](const auto& graph, const std::string&, Value value) {
      if (&graph != &file_->proto().graph() || Producer(value) == nullptr) return;
      for (const Node* node : TopologicalOrder({value}, nullptr, first_new_node_))
        tracker_.Visit(*node);
    };
    return ImportModel(arena_, file_, options);
  }

  const ExampleTracker& tracker() const { return tracker_; }
  const std::vector<Edit>& edits() const { return edits_; }

 private:
  void Mend(const onnx::NodeProto& proto, Node& node) {
    const auto has_examples = [this](Value value) { return tracker_.Find(value) != nullptr; };
    const auto source = std::ranges::find_if(node.inputs, has_examples);
    if (source == node.inputs.end()) return;
    const Examples examples = *tracker_.Find(*source);
    const int count = static_cast<int>(node.inputs.size());
    if (node.Is("Reshape") && count == 2) {
      if (const std::optional<Shape> sizes = SizesIn(node.inputs[1])) {
        if (const std::optional<int64_t> axis = AxisToScale(*source, examples, *sizes))
          Apply({&proto, 1, *axis, std::ssize(*sizes), true}, node);
      }
    } else if (node.Is("Resize") && count == 4 && node.inputs[3] &&
               !node.attributes.contains("axes")) {
      const Shape sizes = SizesIn(node.inputs[3]).value_or(Shape());
      if (!sizes.empty() && sizes[0].Is(batch_.old_size))
        Apply({&proto, 3, 0, std::ssize(sizes), true}, node);
    } else if (IsOneOf(node.op_type, {"Concat", "LSTM", "GRU", "RNN"}) && batch_.old_size == 1) {
      // A class token, or a first state.
      const int64_t rank = source->rank();
      for (int i = node.Is("Concat") ? 0 : 5; i < (node.Is("Concat") ? count : std::min(count, 7));
           ++i) {
        const Value part = node.inputs[i];
        if (part && part.has_rank() && part.rank() == rank && part.dim(examples.axis).Is(1))
          Apply({&proto, i, examples.axis, rank, false}, node);
      }
    }
  }

  // The size of a Reshape that has swallowed the batch, unless it follows the batch already.
  std::optional<int64_t> AxisToScale(Value x, const Examples& examples, const Shape& given) const {
    Shape sizes = given;
    for (int64_t i = 0; i < std::ssize(sizes); ++i) {
      if (sizes[i].Is(0) && i < x.rank()) sizes[i] = x.dim(i);
      if (tracker_.Grows(sizes[i])) return std::nullopt;
    }
    const Dim total = FloorDiv(Product(x.shape()), first_.dim(0)) * batch_.old_size;
    for (Dim& size : sizes) {
      if (size.Is(-1)) size = FloorDiv(total, Product(sizes) * -1);
    }
    const Dim run = examples.run.is_unknown() ? 1 : examples.run;
    const Dim elements = run * StrideOf(x.shape(), examples.axis);
    // A batch of 1 fits on either side of a border between axes. An axis of its own is likeliest,
    // then the right one, but not that of the features. The tracker refuses a wrong choice.
    std::optional<int64_t> axis;
    for (int64_t i = 0; i < std::ssize(sizes); ++i) {
      const Dim stride = StrideOf(sizes, i);
      if (!IsMultiple(elements, stride) ||
          !IsMultiple(sizes[i] * stride, elements * batch_.old_size))
        continue;
      if (!axis || i + 1 < std::ssize(sizes) || sizes[i].Is(batch_.old_size)) axis = i;
      if (sizes[i].Is(batch_.old_size)) break;
    }
    return axis && !given[*axis].Is(-1) && !given[*axis].Is(0) ? axis : std::nullopt;
  }

  void Apply(const Edit& edit, Node& node) {
    Value& operand = node.inputs[edit.operand];
    Builder builder(&arena_);
    Values factors(edit.rank, builder.List({1}));
    factors[edit.axis] = Op("Gather", {Op("Shape", {first_}), builder.List({0})});
    const Value factor = Concat(factors, 0);
    Ints divisors(edit.rank, 1);
    divisors[edit.axis] = batch_.old_size;
    operand = edit.holds_sizes ? operand / builder.List(divisors) * factor
                               : Op("Expand", {operand, factor});
    edits_.push_back(edit);
  }

  ModelFile::Ptr file_;
  Batch batch_;
  Arena arena_;
  Value first_;
  ExampleTracker tracker_{Dim()};
  size_t first_new_node_ = 0;
  std::vector<Edit> edits_;
};

// Writes into the proto what Reader::Apply has done to the nodes.
void WriteEdit(const Edit& edit, const Batch& batch, onnx::ModelProto& model) {
  onnx::GraphProto& graph = *model.mutable_graph();
  onnx::NodeProto& site = *std::ranges::find(*graph.mutable_node(), edit.node,
                                             [](const onnx::NodeProto& node) { return &node; });
  const std::string& output = *std::ranges::max_element(site.output(), {}, &std::string::size);
  const std::string prefix = Text(output, "/free_batch_", edit.operand, "/");
  const auto add = [&](const char* op_type, const std::vector<std::string>& inputs) -> auto& {
    onnx::NodeProto& node = InsertNode(*graph.mutable_node(), site);
    node.set_op_type(op_type);
    node.mutable_input()->Add(inputs.begin(), inputs.end());
    node.add_output(prefix + op_type);
    return node;
  };
  const auto constant = [&](const char* name, const Ints& numbers) {
    onnx::TensorProto& tensor = *graph.add_initializer();
    tensor.set_name(prefix + name);
    tensor.set_data_type(onnx::TensorProto::INT64);
    tensor.add_dims(std::ssize(numbers));
    tensor.mutable_int64_data()->Add(numbers.begin(), numbers.end());
    if (model.ir_version() < 4) {  // These versions list each initializer as an input.
      onnx::ValueInfoProto& input = *graph.add_input();
      input.set_name(tensor.name());
      *input.mutable_type() = TypeToProto(TensorType(DType::kInt64, Shape{std::ssize(numbers)}));
    }
    return tensor.name();
  };
  std::vector<std::string> factors(edit.rank, edit.rank > 1 ? constant("one", {1}) : "");
  factors[edit.axis] =
      add("Gather", {add("Shape", {batch.input}).output(0), constant("first", {0})}).output(0);
  onnx::NodeProto& factor = add("Concat", factors);
  onnx::AttributeProto& axis = *factor.add_attribute();
  axis.set_name("axis");
  axis.set_type(onnx::AttributeProto::INT);
  axis.set_i(0);
  std::string operand = site.input(edit.operand);
  if (batch.old_size != 1) {
    Ints divisors(edit.rank, 1);
    divisors[edit.axis] = batch.old_size;
    operand = add("Div", {operand, constant("old_size", divisors)}).output(0);
  }
  site.set_input(edit.operand,
                 add(edit.holds_sizes ? "Mul" : "Expand", {operand, factor.output(0)}).output(0));
}

absl::Status EndAt(const std::string& name, onnx::ModelProto& model) {
  onnx::GraphProto& graph = *model.mutable_graph();
  const auto makes_it = [&name](const onnx::NodeProto& node) {
    return std::ranges::count(node.output(), name) > 0;
  };
  if (name.empty() || std::ranges::none_of(graph.node(), makes_it)) return absl::OkStatus();
  graph.clear_output();
  graph.add_output()->set_name(name);
  std::set<std::string> inputs;
  for (const onnx::ValueInfoProto* input : TrueInputs(graph)) inputs.insert(input->name());
  return DropUnneeded(model, inputs);
}

}  // namespace

absl::Status FreeBatch(const ModelFile::Ptr& file, const std::string& head_input) {
  onnx::ModelProto& model = file->mutable_proto();
  RETURN_IF_ERROR(EndAt(head_input, model));
  ASSIGN_OR_RETURN(const Batch batch, FreeInputs(*model.mutable_graph()));
  const char* remedy = batch.was_fixed
                           ? "Export the model with a dynamic batch axis, or leave out "
                             "`--free-batch` and accumulate gradients over single batches."
                           : "The model declares no fixed batch, so leave out `--free-batch`.";
  Reader reader(file, batch);
  const absl::StatusOr<ImportedModel> read = reader.Read();
  if (!read.ok()) return Refusal("`--free-batch`: ", read.status().message(), "\n", remedy);

  for (int i = 0; i < std::ssize(read->outputs); ++i) {
    const Value output = read->outputs[i].value;
    if (const Node* culprit = reader.tracker().Culprit(output)) {
      return Refusal("`--free-batch`: ", Describe(*culprit),
                     " cannot be shown to keep the examples of a batch apart. ", remedy);
    }
    const Examples* examples = reader.tracker().Find(output);
    onnx::TypeProto& type = *model.mutable_graph()->mutable_output(i)->mutable_type();
    if (examples == nullptr) continue;
    if (type.tensor_type().shape().dim_size() != output.rank()) {
      type = TypeToProto(TensorType(output.dtype(), Shape(output.rank())));
    }
    type.mutable_tensor_type()
        ->mutable_shape()
        ->mutable_dim(static_cast<int>(examples->axis))
        ->set_dim_param(output.dim(examples->axis).ToString());
  }
  for (const Edit& edit : reader.edits()) WriteEdit(edit, batch, model);
  return absl::OkStatus();
}

}  // namespace onnxgrad
