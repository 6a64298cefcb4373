// Conversions between the IR's small parts and ONNX's messages.

#ifndef ONNXGRAD_IR_PROTO_H_
#define ONNXGRAD_IR_PROTO_H_

#include <functional>
#include <string>

#include "ir/graph.h"
#include "onnx/onnx_pb.h"

namespace onnxgrad {

// Gives the meaning of a dim's name, or the name of a dim ("" to leave it unnamed).
using DimReader = std::function<Dim(const std::string&)>;
using DimWriter = std::function<std::string(const Dim&)>;

// The defaults: a name is a symbol, and only resolved dims are named.
Dim SymbolNamed(const std::string& name);
std::string ResolvedName(const Dim& dim);

Type TypeFromProto(const onnx::TypeProto& proto, const DimReader& read = SymbolNamed);
onnx::TypeProto TypeToProto(const Type& type, const DimWriter& write = ResolvedName);

// The name, type and dims of a tensor, without its data.
onnx::TensorProto TensorHeader(const Tensor& tensor, const std::string& name);

// The whole tensor, read into memory.
absl::StatusOr<onnx::TensorProto> TensorToProto(const Tensor& tensor, const std::string& name);

onnx::AttributeProto::AttributeType AttributeKind(const Attribute& attribute);

// Tensors and graphs are the caller's business: they need a file or a scope to be read.
Attribute PlainAttributeFromProto(const onnx::AttributeProto& proto);

// Leaves a graph empty. A tensor must be in memory.
onnx::AttributeProto AttributeToProto(const std::string& name, const Attribute& attribute);

// The node with its inputs named "x<i>" and its outputs "y<i>", for ONNX's own functions.
onnx::NodeProto StandaloneNode(const Node& node, size_t output_count);

}  // namespace onnxgrad

#endif  // ONNXGRAD_IR_PROTO_H_
