// Checks of a ModelProto's structure that come before any node is read.

#ifndef ONNXGRAD_ONNX_IO_PROTO_STRUCTURE_H_
#define ONNXGRAD_ONNX_IO_PROTO_STRUCTURE_H_

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/statusor.h"
#include "onnx/onnx_pb.h"

namespace onnxgrad {

using NodeProtos = google::protobuf::RepeatedPtrField<onnx::NodeProto>;
using OpsetProtos = google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>;

// The version of each domain.
using Opsets = std::map<std::string, int>;
absl::StatusOr<Opsets> ReadOpsets(const OpsetProtos& imports, Opsets inherited = {});

// A model's own functions.
class FunctionTable {
 public:
  explicit FunctionTable(const onnx::ModelProto& model);

  const onnx::FunctionProto* Find(const onnx::NodeProto& call) const;

  // Refuses recursion, and nodes that nest too deep or are too many once all calls are inlined.
  absl::Status CheckSize(const NodeProtos& nodes) const;

 private:
  std::map<std::tuple<std::string, std::string, std::string>, const onnx::FunctionProto*>
      functions_;
};

// The nodes in an order in which each comes after those it reads from, in its subgraphs too. A
// sorted list keeps its order. Given `wanted`, only the nodes that those values need.
absl::StatusOr<std::vector<const onnx::NodeProto*>> SortNodes(
    const NodeProtos& nodes, const std::optional<std::vector<std::string>>& wanted = std::nullopt);

// Its name, or else that of its first output.
std::string NodeName(const onnx::NodeProto& node);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ONNX_IO_PROTO_STRUCTURE_H_
