#include "checkpoint/origin.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "checkpoint/checkpoint_file.h"

namespace onnxgrad {
namespace {

using Json = nlohmann::json;

// FNV-1a. Files keep these hashes, so neither it nor the sampling may ever change.
uint64_t Hash(const std::string& bytes, uint64_t hash = 0xcbf29ce484222325) {
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

absl::StatusOr<uint64_t> SampledHashOf(const StoredTensor& stored) {
  constexpr uint64_t kSamples = 16;
  constexpr uint64_t kSampleSize = 256;
  const Bytes& data = stored.tensor->data;
  const bool is_whole = data.size() <= kLargestUnsampled;
  uint64_t hash = Hash(Text(stored.name, " ", TypeOf(*stored.tensor)));
  for (uint64_t i = 0; i < (is_whole ? 1 : kSamples); ++i) {
    const Bytes part =
        is_whole ? data : data.Sub((data.size() - kSampleSize) * i / (kSamples - 1), kSampleSize);
    ASSIGN_OR_RETURN(const std::string bytes, part.Read());
    hash = Hash(bytes, hash);
  }
  return hash;
}

struct Origin {
  std::map<std::string, std::string> frozen;  // Fingerprints.
  double lora_scale = 0;
};

absl::StatusOr<Origin> ReadOrigin(const std::string& text) {
  if (text.empty()) return Origin();
  try {
    const Json json = Json::parse(text);
    return Origin{json.at("frozen").get<std::map<std::string, std::string>>(),
                  json.value("lora_scale", 0.0)};
  } catch (const Json::exception&) {
    return BadFile("the record '", kOriginKey,
                   "' of the checkpoint or the model is damaged. Copy the file again.");
  }
}

}  // namespace

absl::StatusOr<std::string> Fingerprint(const std::vector<StoredTensor>& tensors) {
  // Sums, since the formats order the tensors differently.
  uint64_t sampled = 0;
  uint64_t whole = 0;
  for (const StoredTensor& stored : tensors) {
    ASSIGN_OR_RETURN(const uint64_t of_samples, SampledHashOf(stored));
    ASSIGN_OR_RETURN(const uint64_t of_data, stored.tensor->data.Hash());
    sampled += of_samples;
    whole += Hash(absl::StrCat(of_data), of_samples);
  }
  return absl::StrCat(absl::Hex(sampled, absl::kZeroPad16), absl::Hex(whole, absl::kZeroPad16));
}

bool SameFingerprint(const std::string& a, const std::string& b) {
  return !a.empty() && !b.empty() && (a.starts_with(b) || b.starts_with(a));
}

bool IsMarkedUntrained(const Checkpoint& checkpoint) {
  return !checkpoint.untrained_mark.empty() &&
         SameFingerprint(Fingerprint(checkpoint.tensors).value_or(""), checkpoint.untrained_mark);
}

absl::StatusOr<std::string> FormatOrigin(const std::vector<StoredTensor>& frozen,
                                         std::optional<double> lora_scale,
                                         const std::vector<Report::Entry>& stored) {
  Json json = {{"frozen", Json::object()}};
  if (lora_scale) json["lora_scale"] = *lora_scale;
  for (const Report::Entry& entry : stored) {
    if (!entry.original_name.empty())
      json["names"][entry.original_name] = {{"stored", entry.name},
                                            {"transposed", entry.transposed}};
  }
  if (frozen.empty() && json.size() == 1) return "";
  for (const StoredTensor& tensor : frozen) {
    ASSIGN_OR_RETURN(json["frozen"][tensor.name], Fingerprint({tensor}));
  }
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

absl::StatusOr<std::map<std::string, std::string>> FrozenFingerprints(const std::string& origin) {
  ASSIGN_OR_RETURN(Origin read, ReadOrigin(origin));
  return std::move(read.frozen);
}

absl::StatusOr<std::vector<std::string>> CheckOrigin(const Checkpoint& checkpoint,
                                                     const std::string& model_origin,
                                                     const std::set<std::string>& used) {
  ASSIGN_OR_RETURN(const Origin model, ReadOrigin(model_origin));
  ASSIGN_OR_RETURN(Origin trained, ReadOrigin(checkpoint.origin));
  if (model.lora_scale != 0 && trained.lora_scale != 0 && model.lora_scale != trained.lora_scale) {
    return Refusal(
        "the checkpoint does not fit the model: its adapters were trained with alpha / rank = ",
        trained.lora_scale, ", but the model has ", model.lora_scale,
        ". Use artifacts with the `--lora-alpha` and `--lora-rank` that it was trained with.");
  }
  std::vector<std::string> ignored;
  std::vector<std::string> changed;
  for (const StoredTensor& stored : checkpoint.tensors) {
    if (used.contains(stored.name) || checkpoint.nominal) continue;
    trained.frozen.erase(stored.name);
    ASSIGN_OR_RETURN(const std::string fingerprint, Fingerprint({stored}));
    const auto own = model.frozen.find(stored.name);
    if (own == model.frozen.end() || !SameFingerprint(own->second, fingerprint))
      (own == model.frozen.end() ? ignored : changed).push_back(stored.name);
  }
  if (!changed.empty()) {
    return Refusal(
        "the checkpoint does not fit the model: it has other values for ", QuoteAll(changed),
        ", which the model holds as fixed weights. Generate the artifacts with "
        "`--target ort` and those names in `--frozen`, so that they come from the checkpoint.");
  }
  for (const auto& [name, fingerprint] : trained.frozen) {
    const auto own = model.frozen.find(name);
    if (!used.contains(name) && own != model.frozen.end() &&
        !SameFingerprint(own->second, fingerprint))
      changed.push_back(name);
  }
  if (!changed.empty()) {
    return Refusal(
        "the checkpoint does not fit the model: it was trained on another base model, with other "
        "values for ",
        QuoteAll(changed, 3),
        ". Use artifacts of the model that it was trained on. To start from it all the same, "
        "assign its tensors to the parameters of these artifacts' own checkpoint.");
  }
  if (ignored.empty()) return ignored;
  return std::vector{Text("the model takes no ", QuoteAll(ignored),
                          " from the checkpoint, so those values have no effect.")};
}

absl::StatusOr<std::vector<std::string>> CheckOrigin(const CheckpointState& state,
                                                     const std::string& model_origin,
                                                     const std::set<std::string>& used) {
  return CheckOrigin(ViewOf(state), model_origin, used);
}

}  // namespace onnxgrad
