#include "blocks/expansions/constants.h"

#include <utility>

#include "ir/graph.h"
#include "onnx/onnx_pb.h"

namespace onnxgrad {

TensorPtr StringTensor(const std::vector<std::string>& elements, Ints dims) {
  onnx::TensorProto proto;
  proto.mutable_string_data()->Add(elements.begin(), elements.end());
  return std::make_shared<const Tensor>(Tensor{.dtype = DType::kString,
                                               .dims = std::move(dims),
                                               .serialized_elements = proto.SerializeAsString()});
}

Value ConstantList(Builder builder, const Ints& list) { return builder.List(list); }

Value ConstantList(Builder builder, const std::vector<float>& list) {
  return builder.Constant({list.begin(), list.end()}, {std::ssize(list)}, DType::kFloat32);
}

Value ConstantList(Builder builder, const std::vector<std::string>& list) {
  return builder.arena()->NewWeight(StringTensor(list, {std::ssize(list)}), "");
}

}  // namespace onnxgrad
