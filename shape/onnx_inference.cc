#include <exception>

#include "absl/strings/str_join.h"
#include "base/dtype.h"
#include "ir/proto.h"
#include "ir/schema.h"
#include "onnx/defs/schema.h"
#include "shape/rules.h"

namespace onnxgrad {
namespace {

// Shows one node to ONNX. Symbolic dims travel through it as names.
class OnnxContext : public onnx::InferenceContext {
 public:
  explicit OnnxContext(Inference& n)
      : n_(n),
        node_(StandaloneNode(n.node(), n.types().size())),
        data_(n.inputs().size()),
        outputs_(n.types().size()) {
    for (const Value input : n.inputs()) {
      inputs_.push_back(TypeToProto(input.type(), [this](const Dim& dim) {
        std::string name = dim.ToString();
        dims_[name] = dim;
        return name;
      }));
    }
  }

  Type Result(size_t index) const {
    return TypeFromProto(outputs_[index], [this](const std::string& name) {
      const auto found = dims_.find(name);
      return found == dims_.end() ? Dim() : found->second;
    });
  }

  const onnx::AttributeProto* getAttribute(const std::string& name) const override {
    const auto found = std::ranges::find(node_.attribute(), name, &onnx::AttributeProto::name);
    return found == node_.attribute().end() ? nullptr : &*found;
  }

  const onnx::TypeProto* getInputType(size_t index) const override {
    return n_.x(index) ? &inputs_[index] : nullptr;
  }

  const onnx::TensorProto* getInputData(size_t index) const override {
    const Value input = n_.x(index);
    const std::optional<Contents>& contents = BakeContents(input);
    if (!contents || !std::ranges::all_of(*contents, IsConstant)) return nullptr;
    Ints dims;
    for (const Dim& dim : input.shape()) dims.push_back(dim.constant().value_or(0));
    data_[index] = *TensorToProto(*MakeTensor(input.dtype(), dims, *contents), "");
    return &data_[index];
  }

  size_t getNumInputs() const override { return inputs_.size(); }
  size_t getNumOutputs() const override { return outputs_.size(); }
  onnx::TypeProto* getOutputType(size_t index) override { return &outputs_.at(index); }
  onnx::GraphInferencer* getGraphAttributeInferencer(const std::string&) override {
    return nullptr;
  }
  const onnx::SparseTensorProto* getInputSparseData(size_t) const override { return nullptr; }
  const onnx::TensorShapeProto* getSymbolicInput(size_t) const override { return nullptr; }

 private:
  Inference& n_;
  onnx::NodeProto node_;
  std::vector<onnx::TypeProto> inputs_;
  mutable std::vector<onnx::TensorProto> data_;
  std::vector<onnx::TypeProto> outputs_;
  absl::flat_hash_map<std::string, Dim> dims_;
};

}  // namespace

void InferWithOnnx(Inference& n) {
  std::ranges::fill(n.types(), Type());
  const Schema* schema = n.builder().arena()->schemas().Find(n.node());
  const auto is_untyped = [](Value input) { return input && !IsTyped(input.type()); };
  if (schema == nullptr || !Subgraphs(n.node()).empty() ||
      std::ranges::any_of(n.inputs(), is_untyped)) {
    return;
  }
  OnnxContext context(n);
  try {
    if (schema->proto().has_type_and_shape_inference_function()) {
      schema->proto().GetTypeAndShapeInferenceFunction()(context);
    }
    schema->proto().CheckInputOutputType(context);
  } catch (const std::exception& error) {
    const auto describe = [](std::string* out, Value input) { *out += Describe(input); };
    n.Fail(Text(error.what(), ". Its inputs are ", absl::StrJoin(n.inputs(), ", ", describe)));
    return;
  }
  for (size_t i = 0; i < n.types().size(); ++i) n.out(i) = context.Result(i);
}

}  // namespace onnxgrad
