#include "onnx_io/save_edited.h"

#include <algorithm>
#include <limits>

#include "base/limits.h"
#include "onnx_io/external_data.h"
#include "onnx_io/lazy_parse.h"
#include "onnx_io/proto_walk.h"

namespace onnxgrad {
namespace {

using onnx::TensorProto;

bool IsExternal(const TensorProto& tensor) {
  return tensor.data_location() == TensorProto::EXTERNAL;
}

// Returns the field that held the elements. A packed list of floats has the bytes of raw data.
int ClearElements(TensorProto& tensor) {
  const int field = tensor.float_data_size() > 0    ? TensorProto::kFloatDataFieldNumber
                    : tensor.double_data_size() > 0 ? TensorProto::kDoubleDataFieldNumber
                                                    : TensorProto::kRawDataFieldNumber;
  tensor.clear_raw_data();
  tensor.clear_float_data();
  tensor.clear_double_data();
  tensor.clear_int32_data();
  tensor.clear_int64_data();
  tensor.clear_uint64_data();
  tensor.clear_external_data();
  return field;
}

// Fields may come in any order, so those that lead to `inline_` tensors are appended as ranges.
class Splicer {
 public:
  explicit Splicer(const TensorContents& inline_tensors) : inline_(inline_tensors) {}

  Pieces Write(onnx::ModelProto& model) const {
    Pieces graph = Field(onnx::ModelProto::kGraphFieldNumber, Write(*model.mutable_graph()));
    model.clear_graph();
    return Joined(model, graph);
  }

 private:
  static Pieces Field(int number, const Pieces& content) {
    Pieces field;
    field.Append(FieldHeader(number, content.size()));
    field.Append(content);
    return field;
  }

  static Pieces Joined(const auto& message, const Pieces& further_fields) {
    Pieces all;
    all.Append(message.SerializeAsString());
    all.Append(further_fields);
    return all;
  }

  // Empties the list.
  Pieces Take(int number, auto& list) const {
    Pieces fields;
    for (auto& item : list) fields.Append(Field(number, Write(item)));
    list.Clear();
    return fields;
  }

  Pieces Write(onnx::GraphProto& graph) const {
    Pieces fields = Take(onnx::GraphProto::kNodeFieldNumber, *graph.mutable_node());
    fields.Append(Take(onnx::GraphProto::kInitializerFieldNumber, *graph.mutable_initializer()));
    return Joined(graph, fields);
  }

  Pieces Write(onnx::NodeProto& node) const {
    const auto is_nested = [](const auto& item) { return item.has_t() || item.has_g(); };
    if (std::ranges::none_of(node.attribute(), is_nested)) return Joined(node, {});
    return Joined(node, Take(onnx::NodeProto::kAttributeFieldNumber, *node.mutable_attribute()));
  }

  Pieces Write(onnx::AttributeProto& attribute) const {
    Pieces fields;
    if (attribute.has_t())
      fields.Append(Field(onnx::AttributeProto::kTFieldNumber, Write(*attribute.mutable_t())));
    if (attribute.has_g())
      fields.Append(Field(onnx::AttributeProto::kGFieldNumber, Write(*attribute.mutable_g())));
    attribute.clear_t();
    attribute.clear_g();
    return Joined(attribute, fields);
  }

  Pieces Write(TensorProto& tensor) const {
    const auto found = inline_.find(&tensor);
    if (found == inline_.end()) return Joined(tensor, {});
    Pieces elements;
    elements.Append(found->second->data);
    return Joined(tensor, Field(ClearElements(tensor), elements));
  }

  const TensorContents& inline_;
};

}  // namespace

absl::StatusOr<Pieces> SaveEdited(ModelFile& file, const TensorContents& replaced,
                                  bool moves_inline_tensors, SharedWeights& weights) {
  std::vector<std::pair<TensorProto*, TensorPtr>> tensors;
  uint64_t inline_size = 0;
  for (TensorProto* proto : AllTensors(file.mutable_proto())) {
    const auto found = replaced.find(proto);
    ASSIGN_OR_RETURN(const TensorPtr tensor,
                     found == replaced.end() ? file.Locate(*proto, proto->name()) : found->second);
    tensors.emplace_back(proto, tensor);
    if (!IsExternal(*proto)) inline_size += tensor->data.size();
  }
  moves_inline_tensors |= inline_size > kMaxInlineWeightBytes;

  TensorContents spliced;
  for (const auto& [proto, tensor] : tensors) {
    if (IsExternal(*proto) || (moves_inline_tensors && weights.Takes(*tensor))) {
      ClearElements(*proto);
      const SharedWeights::Location location = weights.Place(tensor);
      ReferToExternalData(location.file, location.offset, tensor->data.size(), *proto);
    } else if (replaced.contains(proto) || SkippedIndex(*proto)) {
      spliced[proto] = tensor;
    }
  }
  Pieces content = Splicer(spliced).Write(file.mutable_proto());
  if (content.size() > std::numeric_limits<int32_t>::max())
    return OverLimit("the model would exceed ONNX's limit of 2 GiB. Give --external-data.");
  return content;
}

}  // namespace onnxgrad
