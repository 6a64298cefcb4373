#include "train/model.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/dim.h"
#include "base/dtype.h"

namespace onnxgrad::train {
namespace {

bool IsApps(Role role) {
  using enum Role;
  return role == kInput || role == kLossInput || role == kLoss || role == kOutput ||
         role == kInputGradient || role == kUnknown;
}

// The models of version 0.1 do not tell the app's roles apart, nor those of stored tensors.
bool Agree(const PortInfo& listed, const PortInfo& declared) {
  if (listed.name != declared.name) return false;
  if (IsApps(listed.role)) {
    return IsApps(declared.role) &&
           (!IsTensor(listed.type) || listed.type.dtype == declared.type.dtype);
  }
  return (listed.role == declared.role || (IsStored(listed.role) && IsStored(declared.role))) &&
         listed.of == declared.of && listed.state == declared.state &&
         listed.type.dtype == declared.type.dtype && IsTensor(listed.type) &&
         StaticDims(listed.type.shape) && SameShape(listed.type.shape, declared.type.shape);
}

std::string Describe(const std::vector<PortInfo>& ports, size_t index) {
  if (index >= ports.size()) return "nothing";
  const PortInfo& port = ports[index];
  return Text(Quote(port.name), " (", port.type, ", ", port.role,
              port.of.empty() ? "" : " of " + Quote(port.of), ")");
}

// Copies and frees a text that the runtime has allocated.
std::string Take(OrtAllocator* allocator, char* text) {
  if (text == nullptr) return "";
  std::string copy = text;
  allocator->Free(allocator, text);
  return copy;
}

}  // namespace

bool IsStored(Role role) {
  return role == Role::kParameter || role == Role::kStatistic || role == Role::kFrozen;
}

std::vector<const PortInfo*> AppPorts(const std::vector<PortInfo>& ports) {
  std::vector<const PortInfo*> chosen;
  for (const PortInfo& port : ports) {
    if (IsApps(port.role)) chosen.push_back(&port);
  }
  return chosen;
}

absl::StatusOr<Model> Model::Open(const Runtime& runtime, const OrtSessionOptions* options,
                                  const SetFiles& files, const std::string& kind) {
  ASSIGN_OR_RETURN(const Manifest::ModelInfo* info, files.Find(kind));
  ASSIGN_OR_RETURN(Owned<OrtSession> session, files.Load(runtime, options, info->file));
  Model model(runtime, *info, std::move(session));
  RETURN_IF_ERROR(model.CheckAgainstManifest(files.manifest()));
  ASSIGN_OR_RETURN(model.origin_, model.Metadata(kOriginKey));
  return model;
}

absl::StatusOr<std::string> Model::Metadata(const char* key) const {
  const OrtApi& api = runtime_.api();
  OrtAllocator* allocator = nullptr;
  RETURN_IF_ERROR(runtime_.Check(api.GetAllocatorWithDefaultOptions(&allocator)));
  ASSIGN_OR_RETURN(const auto metadata, runtime_.Make(api.ReleaseModelMetadata,
                                                      api.SessionGetModelMetadata, session_.get()));
  char* text = nullptr;
  RETURN_IF_ERROR(runtime_.Check(
      api.ModelMetadataLookupCustomMetadataMap(metadata.get(), allocator, key, &text)));
  return Take(allocator, text);
}

absl::StatusOr<std::vector<PortInfo>> Model::DeclaredPorts(bool inputs) const {
  const OrtApi& api = runtime_.api();
  const auto get_count = inputs ? api.SessionGetInputCount : api.SessionGetOutputCount;
  const auto get_name = inputs ? api.SessionGetInputName : api.SessionGetOutputName;
  const auto get_type = inputs ? api.SessionGetInputTypeInfo : api.SessionGetOutputTypeInfo;
  OrtAllocator* allocator = nullptr;
  RETURN_IF_ERROR(runtime_.Check(api.GetAllocatorWithDefaultOptions(&allocator)));
  size_t count = 0;
  RETURN_IF_ERROR(runtime_.Check(get_count(session_.get(), &count)));
  std::vector<PortInfo> ports(count);
  for (size_t i = 0; i < count; ++i) {
    char* name = nullptr;
    RETURN_IF_ERROR(runtime_.Check(get_name(session_.get(), i, allocator, &name)));
    ports[i].name = Take(allocator, name);
    ASSIGN_OR_RETURN(const auto type,
                     runtime_.Make(api.ReleaseTypeInfo, get_type, session_.get(), i));
    ASSIGN_OR_RETURN(const std::optional<Tensor> tensor, runtime_.Describe(type.get()));
    if (tensor) ports[i].type = TypeOf(*tensor);
  }
  return ports;
}

absl::Status Model::CheckAgainstManifest(const Manifest& manifest) const {
  Signature declared;
  ASSIGN_OR_RETURN(declared.inputs, DeclaredPorts(/*inputs=*/true));
  ASSIGN_OR_RETURN(declared.outputs, DeclaredPorts(/*inputs=*/false));
  std::set<std::string> stored;
  for (const PortInfo& port : manifest.models.at("training").inputs) {
    if (IsStored(port.role)) stored.insert(port.name);
  }
  ASSIGN_OR_RETURN(const std::string roles, Metadata(kRolesKey));
  RETURN_IF_ERROR(AssignRoles(roles, stored, declared));
  for (const auto side : {&Signature::inputs, &Signature::outputs}) {
    const std::vector<PortInfo>& listed = info().*side;
    const size_t at = std::ranges::mismatch(listed, declared.*side, Agree).in1 - listed.begin();
    if (at == std::max(listed.size(), (declared.*side).size())) continue;
    return BadFile("the manifest is damaged, or is not that of ", Quote(info_->file), ": it lists ",
                   Describe(listed, at), " where the model has ", Describe(declared.*side, at),
                   ". Copy or generate the whole set again.");
  }
  return absl::OkStatus();
}

absl::Status Model::Bind(const std::function<absl::StatusOr<Buffer>(const PortInfo&)>& find) {
  decltype(bound_) bound;
  const auto bind = [&](const std::vector<PortInfo>& ports) -> absl::StatusOr<Side> {
    Side side;
    for (const PortInfo& port : ports) {
      side.names.push_back(port.name.c_str());
      OrtValue*& slot = side.values.emplace_back();
      if (IsApps(port.role)) continue;
      ASSIGN_OR_RETURN(Buffer buffer, find(port));
      if (!Fits(buffer.type(), port.type)) {
        return Refusal(Quote(info_->file), " takes ", Quote(port.name), " as ", port.type,
                       ", but the checkpoint or the training model has ", buffer.type(),
                       ". Use a checkpoint and models of one set.");
      }
      ASSIGN_OR_RETURN(Owned<OrtValue> value, runtime_.ValueOf(buffer));
      slot = bound.emplace_back(std::move(buffer), std::move(value)).second.get();
    }
    return side;
  };
  ASSIGN_OR_RETURN(Side inputs, bind(info_->inputs));
  ASSIGN_OR_RETURN(outputs_, bind(info_->outputs));
  inputs_ = std::move(inputs);
  bound_ = std::move(bound);
  return absl::OkStatus();
}

absl::Status Model::CheckInputs(Inputs inputs) const {
  const std::vector<const PortInfo*> ports = AppPorts(info_->inputs);
  if (inputs.size() != ports.size()) {
    std::vector<std::string> names;
    for (const PortInfo* port : ports) names.push_back(port->name);
    return BadOption(Quote(info_->file), " takes ", Count(ports.size(), "input"), ", but got ",
                     inputs.size(), ". Pass ", QuoteAll(names, names.size()), ", in this order.");
  }
  // onnxruntime does not compare named dims, and a loss would broadcast one target over a batch.
  std::map<std::string, std::pair<int64_t, std::string>> sizes;  // Each with its first input.
  for (size_t i = 0; i < ports.size(); ++i) {
    const PortInfo& port = *ports[i];
    if (inputs[i] == nullptr) return BadOption("the input ", Quote(port.name), " is NULL.");
    if (!IsTensor(port.type)) continue;
    ASSIGN_OR_RETURN(const std::optional<Tensor> given, runtime_.Describe(inputs[i]));
    if (!given || !Fits(TypeOf(*given), port.type)) {
      return BadOption("the input ", Quote(port.name), " must be ", port.type, ", but is ",
                       given ? ToString(TypeOf(*given)) : "no tensor", ".");
    }
    for (size_t axis = 0; port.type.shape && axis < given->dims.size(); ++axis) {
      const Dim& dim = (*port.type.shape)[axis];
      if (dim.is_unknown() || dim.constant()) continue;
      const auto& [size, first] =
          sizes.try_emplace(dim.ToString(), given->dims[axis], port.name).first->second;
      if (size == given->dims[axis]) continue;
      return BadOption("the input ", Quote(port.name), " must be ", port.type, ", but is ",
                       TypeOf(*given), ", while ", Quote(first), " has ", dim, " = ", size, ".");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Outputs> Model::Run(const OrtRunOptions* options, Inputs inputs) const {
  const OrtApi& api = runtime_.api();
  std::vector<const OrtValue*> feeds;
  auto given = inputs.begin();
  for (const OrtValue* value : inputs_.values) feeds.push_back(value != nullptr ? value : *given++);
  std::vector<OrtValue*> results = outputs_.values;
  Outputs outputs;
  outputs.reserve(results.size());
  RETURN_IF_ERROR(
      runtime_.Check(api.Run(session_.get(), options, inputs_.names.data(), feeds.data(),
                             feeds.size(), outputs_.names.data(), results.size(), results.data())));
  for (size_t i = 0; i < results.size(); ++i) {
    if (outputs_.values[i] == nullptr) outputs.emplace_back(results[i], api.ReleaseValue);
  }
  // An output that is an input or a weight shares that one's memory, so each tensor is copied.
  for (Owned<OrtValue>& output : outputs) {
    if (const absl::StatusOr<Buffer> buffer = runtime_.BufferOf(output.get()); buffer.ok()) {
      ASSIGN_OR_RETURN(output, runtime_.CopyOf(*buffer));
    }
  }
  return outputs;
}

}  // namespace onnxgrad::train
