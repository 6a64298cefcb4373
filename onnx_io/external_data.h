// How a tensor refers to its elements in another file.

#ifndef ONNXGRAD_ONNX_IO_EXTERNAL_DATA_H_
#define ONNXGRAD_ONNX_IO_EXTERNAL_DATA_H_

#include <cstdint>
#include <string>

#include "onnx/onnx_pb.h"

namespace onnxgrad {

inline void ReferToExternalData(const std::string& location, uint64_t offset, uint64_t length,
                                onnx::TensorProto& tensor) {
  const auto add = [&tensor](const char* key, const std::string& value) {
    onnx::StringStringEntryProto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  };
  tensor.set_data_location(onnx::TensorProto::EXTERNAL);
  add("location", location);
  add("offset", std::to_string(offset));
  add("length", std::to_string(length));
}

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_EXTERNAL_DATA_H_
