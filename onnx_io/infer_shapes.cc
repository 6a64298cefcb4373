#include <map>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_replace.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "ir/proto.h"
#include "onnx_io/import.h"
#include "onnxgrad/shapes.h"

namespace onnxgrad {
namespace {

using GraphValues = std::map<const onnx::GraphProto*, absl::flat_hash_map<std::string, Value>>;

// A size that only the runtime knows gets a name too, which shows where it recurs.
std::string NameOf(const Dim& dim) {
  return IsResolved(dim) ? dim.ToString()
                         : absl::StrReplaceAll(dim.ToString(), {{"?", "unknown_"}});
}

void Annotate(onnx::GraphProto& graph, const GraphValues& values, bool is_main) {
  const auto known = values.find(&graph);
  const auto annotate = [&](onnx::ValueInfoProto& info) {
    if (known == values.end()) return;
    const auto value = known->second.find(info.name());
    if (value == known->second.end() || !IsTyped(value->second.type())) return;
    const Type& inferred = value->second.type();
    *info.mutable_type() = TypeToProto(
        inferred.shape ? inferred : BothTypes(inferred, TypeFromProto(info.type())), NameOf);
  };
  absl::flat_hash_set<std::string> declared;
  for (auto* infos : {graph.mutable_output(), graph.mutable_value_info()}) {
    for (onnx::ValueInfoProto& info : *infos) {
      declared.insert(info.name());
      annotate(info);
    }
  }
  if (!is_main) std::ranges::for_each(*graph.mutable_input(), annotate);
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) Annotate(*attribute.mutable_g(), values, /*is_main=*/false);
    }
    for (const std::string& name : node.output()) {
      onnx::ValueInfoProto info;
      info.set_name(name);
      if (!declared.contains(name)) annotate(info);
      if (info.has_type()) *graph.add_value_info() = std::move(info);
    }
  }
}

}  // namespace

absl::StatusOr<std::string> InferShapes(std::string model, const ShapeOptions& options) {
  std::string annotated;
  RETURN_IF_ERROR(Guarded([&]() -> absl::Status {
    if (options.int_max < 1) return BadOption("int_max must be positive, not ", options.int_max);
    ASSIGN_OR_RETURN(const ModelFile::Ptr file,
                     ModelFile::ForAnnotation(std::move(model), options.data_directory));
    Arena arena;
    arena.shape_options() = options;
    GraphValues values;
    const auto record = [&values](const onnx::GraphProto& graph, const std::string& name,
                                  Value value) { values[&graph][name] = value; };
    RETURN_IF_ERROR(ImportModel(arena, file, {.on_value = record}).status());
    Annotate(*file->mutable_proto().mutable_graph(), values, /*is_main=*/true);
    if (file->proto().SerializeToString(&annotated)) return absl::OkStatus();
    return OverLimit("with its shapes, the model is over 2 GiB. Save it with external data.");
  }));
  return annotated;
}

}  // namespace onnxgrad
