#include "checkpoint/model_metadata.h"

#include <optional>
#include <string_view>

#include "base/status.h"

namespace onnxgrad {
namespace {

std::optional<uint64_t> TakeVarint(std::string_view& bytes) {
  uint64_t number = 0;
  for (unsigned shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    number |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return number;
  }
  return std::nullopt;
}

// Visits the length-delimited fields of a protobuf message, whose others must be varints.
absl::Status ForEachWireField(Bytes message, const std::string& label,
                              const std::function<absl::Status(uint64_t, const Bytes&)>& visit) {
  constexpr uint64_t kLongestHeader = 20;
  while (message.size() > 0) {
    ASSIGN_OR_RETURN(const std::string header, message.Sub(0, kLongestHeader).Read());
    std::string_view rest = header;
    const uint64_t tag = TakeVarint(rest).value_or(0);
    const std::optional<uint64_t> number = TakeVarint(rest);
    message = message.Sub(header.size() - rest.size(), message.size());
    const bool is_delimited = tag % 8 == 2;
    if (tag < 8 || !number || (is_delimited ? *number > message.size() : tag % 8 != 0))
      return BadFile(label, " is no ONNX model, or is cut off. Copy or generate the set again.");
    if (!is_delimited) continue;
    RETURN_IF_ERROR(visit(tag / 8, message.Sub(0, *number)));
    message = message.Sub(*number, message.size());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelMetadata> MetadataOf(const Bytes& model, const std::string& label) {
  // Field numbers in onnx.proto: of a model, and of one entry.
  constexpr uint64_t kMetadataProps = 14;
  constexpr uint64_t kKey = 1;
  ModelMetadata metadata;
  RETURN_IF_ERROR(ForEachWireField(model, label, [&](uint64_t field, const Bytes& entry) {
    if (field != kMetadataProps) return absl::OkStatus();
    std::string key;
    std::string value;
    absl::Status status = ForEachWireField(entry, label, [&](uint64_t part, const Bytes& text) {
      ASSIGN_OR_RETURN((part == kKey ? key : value), text.Read());
      return absl::OkStatus();
    });
    metadata[key] = std::move(value);
    return status;
  }));
  return metadata;
}

absl::Status CheckSameSet(const std::string& kind, const std::string& set,
                          const std::string& training_set) {
  if (set.empty() || training_set.empty() || set == training_set) return absl::OkStatus();
  return Refusal(
      "the ", kind,
      " model is of another set than the training model. Copy or generate the whole set again.");
}

}  // namespace onnxgrad
