#include "parameters/several_files/join.h"

#include <algorithm>
#include <set>

#include "base/status.h"
#include "onnx_io/proto_walk.h"
#include "parameters/names.h"
#include "parameters/tensor_values.h"

namespace onnxgrad {
namespace {

constexpr char kEncoderStates[] = "encoder_hidden_states";

bool HasInput(const onnx::GraphProto& graph, const std::string& name) {
  return std::ranges::count(graph.input(), name, &onnx::ValueInfoProto::name) > 0;
}

std::set<std::string> DefinedNames(onnx::GraphProto& graph) {
  std::set<std::string> names;
  ForEachGraph(graph, [&names](onnx::GraphProto& one, const onnx::GraphProto* /*outer*/) {
    for (const onnx::ValueInfoProto& input : one.input()) names.insert(input.name());
    for (const onnx::TensorProto& tensor : one.initializer()) names.insert(tensor.name());
    for (const onnx::NodeProto& node : one.node())
      names.insert(node.output().begin(), node.output().end());
  });
  names.erase("");
  return names;
}

absl::Status MergeOpsets(const onnx::ModelProto& encoder, onnx::ModelProto& joined) {
  for (const onnx::OperatorSetIdProto& opset : encoder.opset_import()) {
    const auto same =
        std::ranges::find(joined.opset_import(), opset.domain(), &onnx::OperatorSetIdProto::domain);
    if (same == joined.opset_import().end()) {
      *joined.add_opset_import() = opset;
    } else if (same->version() != opset.version()) {
      return Refusal("the encoder has opset ", opset.version(), ", and its decoder ",
                     same->version(), ". Export both with the same.");
    }
  }
  for (const onnx::FunctionProto& function : encoder.functions()) {
    const auto namesake = std::ranges::find_if(joined.functions(), [&](const auto& other) {
      return other.domain() == function.domain() && other.name() == function.name();
    });
    if (namesake == joined.functions().end()) {
      *joined.add_functions() = function;
    } else if (namesake->SerializeAsString() != function.SerializeAsString()) {
      return Refusal("the encoder and its decoder each have their own function ",
                     Quote(function.name()), ". Inline the functions with onnx.inliner.");
    }
  }
  joined.set_ir_version(std::max(joined.ir_version(), encoder.ir_version()));
  return absl::OkStatus();
}

// Two files may call the lengths of their sequences alike, but those differ.
void KeepLengthsApart(const onnx::GraphProto& encoder, onnx::GraphProto& decoder) {
  std::set<std::string> lengths;
  for (const onnx::ValueInfoProto& input : encoder.input()) {
    const auto& dims = input.type().tensor_type().shape().dim();
    for (int axis = 1; axis < dims.size(); ++axis) lengths.insert(dims[axis].dim_param());
  }
  const auto tokens = std::ranges::find(decoder.input(), "input_ids", &onnx::ValueInfoProto::name);
  if (tokens == decoder.input().end() || tokens->type().tensor_type().shape().dim_size() < 2)
    return;
  const std::string length = tokens->type().tensor_type().shape().dim(1).dim_param();
  if (length.empty() || !lengths.contains(length)) return;
  ForEachGraph(decoder, [&length](onnx::GraphProto& graph, const onnx::GraphProto* /*outer*/) {
    for (auto* infos :
         {graph.mutable_input(), graph.mutable_output(), graph.mutable_value_info()}) {
      for (onnx::ValueInfoProto& info : *infos) {
        if (!info.type().tensor_type().has_shape()) continue;
        for (auto& dim :
             *info.mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim()) {
          if (dim.dim_param() == length) dim.set_dim_param("decoder_" + length);
        }
      }
    }
  });
}

// A name that an exporter made up stays such a name, since that tells its weight's origin.
std::string AnotherName(const std::string& name) {
  const std::string stem = WithoutToolSuffixes(name);
  return IsNumberedName(stem) ? Text(stem, "0", name.substr(stem.size())) : Text("encoder.", name);
}

void KeepNamesApart(onnx::GraphProto& encoder, onnx::GraphProto& decoder) {
  const std::set<std::string> of_encoder = DefinedNames(encoder);
  const std::set<std::string> of_decoder = DefinedNames(decoder);
  std::set<std::string> taken = of_encoder;
  taken.insert(of_decoder.begin(), of_decoder.end());
  for (const std::string& name : of_encoder) {
    if (!of_decoder.contains(name)) continue;
    std::string other = name;
    while (!taken.insert(other).second) other = AnotherName(other);
    RenameValue(encoder, name, other);
  }
}

// Both files hold a copy of an embedding that the network shares.
absl::Status ShareEmbeddings(onnx::GraphProto& encoder, ModelFile& joined) {
  std::set<std::string> tables;
  for (const onnx::NodeProto& node : encoder.node()) {
    if (node.op_type() == "Gather" && node.input_size() > 0) tables.insert(node.input(0));
  }
  std::map<std::string, std::string> shared;
  for (const onnx::TensorProto& own : encoder.initializer()) {
    if (own.dims_size() != 2 || !tables.contains(own.name())) continue;
    ASSIGN_OR_RETURN(const TensorPtr table, joined.Locate(own, own.name()));
    for (const onnx::TensorProto& other : joined.proto().graph().initializer()) {
      if (!std::ranges::equal(own.dims(), other.dims())) continue;
      ASSIGN_OR_RETURN(const TensorPtr candidate, joined.Locate(other, other.name()));
      if (AreEqual(*table, *candidate)) shared.emplace(own.name(), other.name());
    }
  }
  const auto stays = [&shared](const auto& item) { return !shared.contains(item.name()); };
  KeepIf(*encoder.mutable_initializer(), stays);
  KeepIf(*encoder.mutable_input(), stays);
  KeepIf(*encoder.mutable_value_info(), stays);
  for (const auto& [own, other] : shared) RenameValue(encoder, own, other);
  return absl::OkStatus();
}

void Connect(onnx::GraphProto& decoder, const std::string& input, const std::string& source) {
  KeepIf(*decoder.mutable_input(), [&input](const auto& item) { return item.name() != input; });
  RenameValue(decoder, input, source);
}

}  // namespace

absl::StatusOr<ModelFile::Ptr> JoinFiles(ModelFile& model,
                                         const std::vector<ModelFile::Ptr>& others) {
  const auto is_decoder = [](const ModelFile::Ptr& file) {
    return HasInput(file->proto().graph(), kEncoderStates);
  };
  const auto decoder_file = std::ranges::find_if(others, is_decoder);
  if (decoder_file == others.end() || HasInput(model.proto().graph(), kEncoderStates))
    return std::make_shared<ModelFile>(model);
  const auto joined = std::make_shared<ModelFile>(**decoder_file);
  onnx::ModelProto encoder_model = joined->Adopt(model);
  RETURN_IF_ERROR(MergeOpsets(encoder_model, joined->mutable_proto()));
  onnx::GraphProto& encoder = *encoder_model.mutable_graph();
  onnx::GraphProto& decoder = *joined->mutable_proto().mutable_graph();
  if (encoder.output_size() == 0) return Refusal(model.label(), " has no output for its decoder.");

  KeepLengthsApart(encoder, decoder);
  for (const std::string name : {"input_ids", "attention_mask"})
    RenameValue(decoder, name, "decoder_" + name);
  KeepNamesApart(encoder, decoder);
  RETURN_IF_ERROR(ShareEmbeddings(encoder, *joined));
  Connect(decoder, kEncoderStates, encoder.output(0).name());
  if (HasInput(encoder, "attention_mask"))
    Connect(decoder, "encoder_attention_mask", "attention_mask");

  encoder.clear_output();
  encoder.MergeFrom(decoder);  // Appends the lists.
  decoder.Swap(&encoder);
  return joined;
}

}  // namespace onnxgrad
