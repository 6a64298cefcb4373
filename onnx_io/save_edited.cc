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

// Fields may come in any order, so those that lead to new elements are appended as ranges.
class Splicer {
 public:
  Splicer(const NewElements& spliced, const LateFileName* late_name)
      : spliced_(spliced), late_name_(late_name) {}

  Pieces Write(onnx::ModelProto& model) const {
    Pieces fields = Field(onnx::ModelProto::kGraphFieldNumber, Write(*model.mutable_graph()));
    model.clear_graph();
    fields.Append(Take(onnx::ModelProto::kFunctionsFieldNumber, *model.mutable_functions()));
    return Joined(model, fields);
  }

 private:
  Pieces Field(int number, const Pieces& content) const {
    Pieces field;
    if (const auto late = late_name_ ? late_name_->postpone_field(number, content) : std::nullopt) {
      field.Append(*late);
    } else {
      field.Append(FieldHeader(number, content.size()));
      field.Append(content);
    }
    return field;
  }

  Pieces Field(int number, const Bytes& bytes) const {
    Pieces content;
    content.Append(bytes);
    return Field(number, content);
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

  Pieces Write(onnx::FunctionProto& function) const {
    return Joined(function, Take(onnx::FunctionProto::kNodeFieldNumber, *function.mutable_node()));
  }

  Pieces Write(onnx::NodeProto& node) const {
    const auto is_nested = [this](const onnx::AttributeProto& item) {
      return item.has_t() || item.has_g() || item.tensors_size() > 0 || item.graphs_size() > 0 ||
             spliced_.floats.contains(&item);
    };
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
    fields.Append(Take(onnx::AttributeProto::kTensorsFieldNumber, *attribute.mutable_tensors()));
    fields.Append(Take(onnx::AttributeProto::kGraphsFieldNumber, *attribute.mutable_graphs()));
    if (const auto found = spliced_.floats.find(&attribute); found != spliced_.floats.end())
      fields.Append(TakeFloats(attribute, found->second->data));
    return Joined(attribute, fields);
  }

  Pieces TakeFloats(onnx::AttributeProto& attribute, const Bytes& elements) const {
    Pieces fields;
    if (attribute.type() == onnx::AttributeProto::FLOAT) {
      constexpr char kTagOfFloat = onnx::AttributeProto::kFFieldNumber * 8 + 5;
      attribute.clear_f();
      fields.Append(std::string(1, kTagOfFloat));
      fields.Append(elements.Sub(0, sizeof(float)));
      return fields;
    }
    const Bytes leading = elements.Sub(0, attribute.floats_size() * sizeof(float));
    onnx::AttributeProto rest;
    rest.mutable_floats()->Add(attribute.floats().begin() + leading.size() / sizeof(float),
                               attribute.floats().end());
    attribute.clear_floats();
    fields = Field(onnx::AttributeProto::kFloatsFieldNumber, leading);
    fields.Append(rest.SerializeAsString());
    return fields;
  }

  Pieces Write(TensorProto& tensor) const {
    if (const auto found = spliced_.tensors.find(&tensor); found != spliced_.tensors.end())
      return Joined(tensor, Field(ClearElements(tensor), found->second->data));
    return Joined(tensor,
                  Take(TensorProto::kExternalDataFieldNumber, *tensor.mutable_external_data()));
  }

  // An entry of a tensor's external data.
  Pieces Write(onnx::StringStringEntryProto& entry) const {
    if (late_name_ == nullptr || entry.key() != "location") return Joined(entry, {});
    entry.clear_value();
    return Joined(entry,
                  Field(onnx::StringStringEntryProto::kValueFieldNumber, late_name_->placeholder));
  }

  const NewElements& spliced_;
  const LateFileName* late_name_;
};

}  // namespace

absl::StatusOr<Pieces> SaveEdited(ModelFile& file, const NewElements& replaced,
                                  bool moves_inline_tensors, SharedWeights& weights,
                                  const LateFileName* late_name) {
  std::vector<std::pair<TensorProto*, TensorPtr>> tensors;
  uint64_t inline_size = 0;
  for (TensorProto* proto : AllTensors(file.mutable_proto())) {
    const auto found = replaced.tensors.find(proto);
    ASSIGN_OR_RETURN(const TensorPtr tensor, found == replaced.tensors.end()
                                                 ? file.Locate(*proto, proto->name())
                                                 : found->second);
    tensors.emplace_back(proto, tensor);
    if (!IsExternal(*proto)) inline_size += tensor->data.size();
  }
  moves_inline_tensors |= inline_size > kMaxInlineWeightBytes;

  NewElements spliced{.floats = replaced.floats};
  for (const auto& [proto, tensor] : tensors) {
    if (IsExternal(*proto) || (moves_inline_tensors && weights.Takes(*tensor))) {
      ClearElements(*proto);
      const SharedWeights::Location location = weights.Place(tensor);
      ReferToExternalData(location.file, location.offset, tensor->data.size(), *proto);
    } else if (replaced.tensors.contains(proto) || SkippedIndex(*proto) ||
               tensor->data.size() > SharedWeights::kLargestInline) {
      spliced.tensors[proto] = tensor;
    }
  }
  Pieces content = Splicer(spliced, late_name).Write(file.mutable_proto());
  if (content.size() > std::numeric_limits<int32_t>::max())
    return OverLimit("the model would exceed ONNX's limit of 2 GiB. Give `--external-data`.");
  return content;
}

}  // namespace onnxgrad
