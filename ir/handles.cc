// The public read-only handles: Value and NodeView.

#include "ir/graph.h"
#include "onnxgrad/builder.h"

namespace onnxgrad {
namespace {

template <typename T>
T AttributeOr(Arena& arena, const Node& node, const std::string& name, const T& otherwise) {
  const auto found = node.attributes.find(name);
  if (found == node.attributes.end()) return otherwise;
  if (const T* content = std::get_if<T>(&found->second.content)) return *content;
  arena.Fail(Text("the attribute ", Quote(name), " of ", Describe(node), " has the wrong type"));
  return otherwise;
}

}  // namespace

const Type& Value::type() const {
  static const Type kNone;
  return def_ == nullptr ? kNone : def_->type;
}

const Shape& Value::shape() const {
  static const Shape kNone;
  if (const std::optional<Shape>& shape = type().shape) return *shape;
  if (arena_ != nullptr && !AnyPoisoned({*this})) {
    arena_->Fail(Text("the rank of ", Describe(*this),
                      " is unknown. Declare the shapes of the model's inputs, and a value_info "
                      "for the outputs of operators that onnxgrad does not know."));
  }
  return kNone;
}

int64_t Value::axis(int64_t possibly_negative) const {
  const int64_t count = rank();
  if (possibly_negative >= -count && possibly_negative < count) {
    return possibly_negative < 0 ? possibly_negative + count : possibly_negative;
  }
  if (has_rank()) arena_->Fail(Text(Describe(*this), " has no axis ", possibly_negative));
  return 0;
}

Dim Value::dim(int64_t axis) const {
  if (!has_rank() || axis < -rank() || axis >= rank()) return {};
  return shape()[axis < 0 ? axis + rank() : axis];
}

std::optional<Ints> Value::constant_ints() const {
  const std::optional<Contents>& contents = BakeContents(*this);
  if (!contents) return std::nullopt;
  Ints list;
  for (const Element& element : *contents) {
    const auto& constant = element.integer.constant();
    if (!constant) return std::nullopt;
    list.push_back(*constant);
  }
  return list;
}

std::optional<double> Value::constant_scalar() const {
  const std::optional<Contents>& contents = BakeContents(*this);
  if (!contents || contents->size() != 1) return std::nullopt;
  const Element& element = contents->front();
  const auto& integer = element.integer.constant();
  return element.real || !integer ? element.real : static_cast<double>(*integer);
}

Builder Value::builder() const { return Builder(arena_); }

const std::string& NodeView::op_type() const { return node_->op_type; }
const Values& NodeView::inputs() const { return node_->inputs; }
const Values& NodeView::outputs() const { return node_->outputs; }
const Attributes& NodeView::attributes() const { return node_->attributes; }

Value NodeView::x(size_t index) const {
  return {arena_, index < node_->inputs.size() ? node_->inputs[index].def() : nullptr};
}

Value NodeView::y(size_t index) const {
  const bool present = index < node_->outputs.size() && !node_->outputs[index].def()->omitted;
  return {arena_, present ? node_->outputs[index].def() : nullptr};
}

int64_t NodeView::Int(const std::string& name, int64_t otherwise) const {
  return AttributeOr(*arena_, *node_, name, otherwise);
}

double NodeView::Float(const std::string& name, double otherwise) const {
  return AttributeOr(*arena_, *node_, name, static_cast<float>(otherwise));
}

std::string NodeView::String(const std::string& name, const std::string& otherwise) const {
  return AttributeOr(*arena_, *node_, name, otherwise);
}

Ints NodeView::IntList(const std::string& name, const Ints& otherwise) const {
  return AttributeOr(*arena_, *node_, name, otherwise);
}

std::vector<float> NodeView::FloatList(const std::string& name) const {
  return AttributeOr(*arena_, *node_, name, std::vector<float>());
}

std::vector<std::string> NodeView::StringList(const std::string& name) const {
  return AttributeOr(*arena_, *node_, name, std::vector<std::string>());
}

}  // namespace onnxgrad
