// The format: the size of the header in eight bytes, the header in JSON, and the tensors' data
// without gaps. What else a checkpoint holds is a JSON text under "onnxgrad" in the metadata:
//   frozen      the names of the tensors that do not train
//   optimizer   step, learning_rate, and state: for each parameter, the names of its state tensors
//   properties  the user's values
//   origin, untrained  as in struct Checkpoint
// A float is {"float": text}, since JSON has no numbers for NaN and infinity.

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/dtype.h"
#include "base/status.h"
#include "checkpoint/checkpoint.h"

namespace onnxgrad {
namespace {

using Json = nlohmann::json;

constexpr char kMetadataKey[] = "__metadata__";
constexpr char kExtrasKey[] = "onnxgrad";
constexpr uint64_t kPrefix = sizeof(uint64_t);
constexpr uint64_t kLargestHeader = 100'000'000;  // The `safetensors` package reads no more.

struct TypeName {
  DType dtype;
  const char* name;
};

constexpr auto kTypeNames = std::to_array<TypeName>({
    {DType::kFloat64, "F64"},
    {DType::kFloat32, "F32"},
    {DType::kFloat16, "F16"},
    {DType::kBfloat16, "BF16"},
    {DType::kInt64, "I64"},
    {DType::kInt32, "I32"},
    {DType::kInt16, "I16"},
    {DType::kInt8, "I8"},
    {DType::kUint64, "U64"},
    {DType::kUint32, "U32"},
    {DType::kUint16, "U16"},
    {DType::kUint8, "U8"},
    {DType::kBool, "BOOL"},
});

// Null if the format has no such type.
const char* NameOf(DType dtype) {
  for (const TypeName& type : kTypeNames) {
    if (type.dtype == dtype) return type.name;
  }
  return nullptr;
}

DType TypeNamed(const std::string& name) {
  for (const TypeName& type : kTypeNames) {
    if (name == type.name) return type.dtype;
  }
  return DType::kUndefined;
}

bool Holds(DType dtype) { return NameOf(dtype) != nullptr; }

absl::Status DamagedSafetensors(const auto&... parts) {
  return BadFile("the safetensors file is damaged: ", parts..., ". Copy or save it again.");
}

// The member `key`, if it is a list of sizes.
std::optional<Ints> Sizes(const Json& entry, const char* key) {
  if (!entry.contains(key) || !entry[key].is_array()) return std::nullopt;
  Ints sizes;
  for (const Json& size : entry[key]) {
    if (!size.is_number_unsigned() || !std::in_range<int64_t>(size.get<uint64_t>())) {
      return std::nullopt;
    }
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

absl::StatusOr<StoredTensor> ReadEntry(const std::string& name, const Json& entry,
                                       const Bytes& data) {
  const std::optional<Ints> dims = Sizes(entry, "shape");
  const std::optional<Ints> range = Sizes(entry, "data_offsets");
  if (!dims || !range || range->size() != 2 || range->front() > range->back() ||
      !entry.contains("dtype") || !entry["dtype"].is_string()) {
    return DamagedSafetensors("tensor ", Quote(name),
                              " lacks a valid dtype, shape or data_offsets");
  }
  const auto type_name = entry["dtype"].get<std::string>();
  const DType dtype = TypeNamed(type_name);
  if (dtype == DType::kUndefined) {
    return BadFile("tensor ", Quote(name), " has the type ", Quote(type_name),
                   ", which onnxgrad does not read. Save it as float32.");
  }
  if (std::cmp_greater(range->back(), data.size())) {
    return DamagedSafetensors("it is truncated before the end of tensor ", Quote(name));
  }
  Tensor tensor{dtype, *dims, data.Sub(range->front(), range->back() - range->front())};
  return StoredTensor{name, std::make_shared<const Tensor>(std::move(tensor))};
}

bool FillExactly(const std::vector<StoredTensor>& tensors, const Bytes& data) {
  uint64_t next = data.offset();
  for (const StoredTensor& stored : tensors) {
    if (stored.tensor->data.offset() != next) return false;
    next += stored.tensor->data.size();
  }
  return next == data.offset() + data.size();
}

Json FloatToJson(float number) { return {{"float", absl::StrFormat("%.9g", number)}}; }

float FloatFromJson(const Json& json) {
  float number = 0;
  if (absl::SimpleAtof(json.at("float").get<std::string>(), &number)) return number;
  throw std::invalid_argument("no number");
}

// The optimizer's state, under the names that the optimizer model gives it.
std::vector<StoredTensor> NamedState(const StoredTensor& stored) {
  std::vector<StoredTensor> named;
  for (const std::string& name : StateNames(stored)) {
    named.push_back({Text(stored.name, "_", name), stored.optimizer_state[named.size()]});
  }
  return named;
}

// Null if the tensors say it all.
Json Extras(const Checkpoint& checkpoint) {
  Json extras;
  for (const StoredTensor& stored : checkpoint.tensors) {
    if (!stored.trainable) extras["frozen"].push_back(stored.name);
    for (const StoredTensor& state : NamedState(stored)) {
      extras["optimizer"]["state"][stored.name].push_back(state.name);
    }
  }
  if (checkpoint.optimizer) {
    extras["optimizer"]["step"] = checkpoint.optimizer->step;
    extras["optimizer"]["learning_rate"] = FloatToJson(checkpoint.optimizer->learning_rate);
  }
  for (const auto& [name, value] : checkpoint.properties) {
    const auto* real = std::get_if<float>(&value);
    extras["properties"][name] =
        real != nullptr ? FloatToJson(*real)
                        : std::visit([](const auto& plain) { return Json(plain); }, value);
  }
  if (!checkpoint.origin.empty()) extras["origin"] = checkpoint.origin;
  if (!checkpoint.untrained_mark.empty()) extras["untrained"] = checkpoint.untrained_mark;
  return extras;
}

// Throws where `extras` is not as `Extras` writes it. It copies no JSON value, as that recurses.
void ApplyExtras(Json extras, Checkpoint& checkpoint) {
  std::map<std::string, StoredTensor*> named;
  for (StoredTensor& stored : checkpoint.tensors) named[stored.name] = &stored;
  for (const Json& name : extras["frozen"]) named.at(name.get<std::string>())->trainable = false;
  if (Json& optimizer = extras["optimizer"]; !optimizer.is_null()) {
    checkpoint.optimizer = {optimizer.at("step").get<int64_t>(),
                            FloatFromJson(optimizer.at("learning_rate"))};
    for (const auto& entry : optimizer["state"].items()) {
      for (const Json& name : entry.value()) {
        StoredTensor& parameter = *named.at(entry.key());
        parameter.optimizer_state.push_back(named.at(name.get<std::string>())->tensor);
        parameter.state_names.push_back(name.get<std::string>().substr(entry.key().size() + 1));
        named.erase(name.get<std::string>());
      }
    }
    std::erase_if(checkpoint.tensors,
                  [&](const StoredTensor& stored) { return !named.contains(stored.name); });
  }
  if (extras.contains("origin")) extras["origin"].get_to(checkpoint.origin);
  if (extras.contains("untrained")) extras["untrained"].get_to(checkpoint.untrained_mark);
  for (const auto& entry : extras["properties"].items()) {
    const Json& json = entry.value();
    auto& value = checkpoint.properties[entry.key()];
    if (json.is_string()) {
      value = json.get<std::string>();
    } else if (json.is_number_integer()) {
      value = json.get<int64_t>();
    } else {
      value = FloatFromJson(json);
    }
  }
}

absl::Status ReadExtras(const Json& entries, Checkpoint& checkpoint) {
  if (!entries.contains(kMetadataKey) || !entries[kMetadataKey].contains(kExtrasKey)) {
    return absl::OkStatus();
  }
  try {
    ApplyExtras(Json::parse(entries[kMetadataKey][kExtrasKey].get<std::string>()), checkpoint);
  } catch (const std::exception&) {
    return DamagedSafetensors("its metadata '", kExtrasKey,
                              "' is invalid, or names a missing tensor");
  }
  if (const auto fault = CheckTensors(checkpoint, Holds)) return DamagedSafetensors(*fault);
  return absl::OkStatus();
}

}  // namespace

bool IsSafetensors(const Bytes& file) {
  const std::string head = file.Sub(0, kPrefix + 1).Read().value_or("");
  uint64_t header_size = 0;
  std::memcpy(&header_size, head.data(), std::min<size_t>(head.size(), kPrefix));
  return head.size() > kPrefix && head.back() == '{' && header_size <= kLargestHeader;
}

absl::StatusOr<Pieces> WriteSafetensors(const Checkpoint& checkpoint) {
  if (checkpoint.nominal) {
    return BadOption("a safetensors checkpoint cannot be nominal. Use `--target ort`.");
  }
  if (const auto fault = CheckTensors(checkpoint, Holds)) {
    return Refusal("cannot write the safetensors checkpoint: ", *fault, ".");
  }
  std::vector<StoredTensor> tensors = checkpoint.tensors;
  for (const StoredTensor& stored : checkpoint.tensors) {
    std::ranges::move(NamedState(stored), std::back_inserter(tensors));
  }
  std::ranges::stable_sort(tensors, std::greater<>(), [](const StoredTensor& stored) {
    return BitWidth(stored.tensor->dtype);
  });

  Json entries = Json::object();
  Pieces data;
  for (const StoredTensor& stored : tensors) {
    if (stored.name == kMetadataKey || !IsUtf8(stored.name)) {
      return Refusal("safetensors cannot hold a tensor named ", Quote(stored.name),
                     ": names must be UTF-8, and '", kMetadataKey,
                     "' is reserved. Rename it in the model.");
    }
    if (entries.contains(stored.name)) {
      return Refusal(Quote(stored.name), " names both a parameter and another's optimizer state. ",
                     "Rename it in the model.");
    }
    const Tensor& tensor = *stored.tensor;
    entries[stored.name] = {{"dtype", NameOf(tensor.dtype)},
                            {"shape", tensor.dims},
                            {"data_offsets", {data.size(), data.size() + tensor.data.size()}}};
    data.Append(tensor.data);
  }
  if (const Json extras = Extras(checkpoint); !extras.is_null()) {
    entries[kMetadataKey][kExtrasKey] =
        extras.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  }
  std::string header = entries.dump();
  header.append((kPrefix - header.size() % kPrefix) % kPrefix, ' ');
  const uint64_t header_size = header.size();
  if (header_size > kLargestHeader) {
    return OverLimit("the parameters' names and shapes take ", ByteCount(header_size),
                     ", more than a safetensors header may. Train fewer tensors.");
  }

  Pieces file;
  file.Append(std::string(reinterpret_cast<const char*>(&header_size), kPrefix));
  file.Append(std::move(header));
  file.Append(data);
  return file;
}

absl::StatusOr<Checkpoint> ReadSafetensors(const Bytes& file) {
  ASSIGN_OR_RETURN(const std::string head, file.Sub(0, kPrefix).Read());
  if (!IsSafetensors(file)) {
    return BadFile("the file is not in the safetensors format. Give the file ",
                   "'checkpoint.safetensors' of the artifacts, or one saved from it.");
  }
  uint64_t header_size = 0;
  std::memcpy(&header_size, head.data(), kPrefix);
  if (header_size > file.size() - kPrefix)
    return DamagedSafetensors("it is truncated within its header");
  ASSIGN_OR_RETURN(const std::string header, file.Sub(kPrefix, header_size).Read());
  const Json entries = Json::parse(header, /*cb=*/nullptr, /*allow_exceptions=*/false);
  if (!entries.is_object()) return DamagedSafetensors("its header is not JSON");

  const Bytes data = file.Sub(kPrefix + header_size, file.size());
  Checkpoint checkpoint;
  for (const auto& entry : entries.items()) {
    if (entry.key() == kMetadataKey) continue;
    ASSIGN_OR_RETURN(StoredTensor stored, ReadEntry(entry.key(), entry.value(), data));
    checkpoint.tensors.push_back(std::move(stored));
  }
  std::ranges::stable_sort(checkpoint.tensors, std::less<>(), [](const StoredTensor& stored) {
    return std::pair(stored.tensor->data.offset(), stored.tensor->data.size());
  });
  if (const auto fault = CheckTensors(checkpoint, Holds)) return DamagedSafetensors(*fault);
  if (!FillExactly(checkpoint.tensors, data))
    return DamagedSafetensors("its tensors overlap or leave gaps");
  RETURN_IF_ERROR(ReadExtras(entries, checkpoint));
  return checkpoint;
}

}  // namespace onnxgrad
