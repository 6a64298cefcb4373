// Parses a ModelProto without reading its large inline weights.

#ifndef ONNXGRAD_ONNX_IO_LAZY_PARSE_H_
#define ONNXGRAD_ONNX_IO_LAZY_PARSE_H_

#include <optional>
#include <vector>

#include "base/bytes.h"
#include "onnx/onnx_pb.h"

namespace onnxgrad {

// Each large raw_data is left in `file` and its range appended to `skipped`; the tensor gets a
// mark for SkippedIndex in its place. kDataLoss if the bytes are no well-formed message.
absl::Status ParseLazily(const Bytes& file, onnx::ModelProto& model, std::vector<Bytes>& skipped);

// The index into `skipped` that the tensor claims. The caller must check its range.
std::optional<size_t> SkippedIndex(const onnx::TensorProto& tensor);

// For a list that has gained `count` entries at its start.
void ShiftSkippedIndex(onnx::TensorProto& tensor, size_t count);

// The start of a length-delimited field.
std::string FieldHeader(int field, uint64_t length);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_LAZY_PARSE_H_
