#include "onnx_io/lazy_parse.h"

#include <google/protobuf/io/coded_stream.h>

#include <array>
#include <limits>

#include "absl/strings/numbers.h"
#include "base/limits.h"
#include "base/status.h"

namespace onnxgrad {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

constexpr char kSkippedKey[] = "onnxgrad.skipped";
constexpr uint64_t kLarge = 4096;  // Smaller messages are copied without a look inside.
constexpr uint64_t kWindow = 16384;
constexpr uint64_t kLongestHeader = 20;  // Two varints.

// What a field holds, as far as it matters on the way to raw_data.
enum class Part : uint8_t { kOther, kModel, kGraph, kNode, kAttribute, kTensor, kRawData };

Part PartOf(Part parent, uint32_t field) {
  using enum Part;
  if (parent == kModel && field == onnx::ModelProto::kGraphFieldNumber) return kGraph;
  if (parent == kGraph && field == onnx::GraphProto::kNodeFieldNumber) return kNode;
  if (parent == kGraph && field == onnx::GraphProto::kInitializerFieldNumber) return kTensor;
  if (parent == kNode && field == onnx::NodeProto::kAttributeFieldNumber) return kAttribute;
  if (parent == kAttribute && field == onnx::AttributeProto::kTFieldNumber) return kTensor;
  if (parent == kAttribute && field == onnx::AttributeProto::kGFieldNumber) return kGraph;
  if (parent == kTensor && field == onnx::TensorProto::kRawDataFieldNumber) return kRawData;
  return kOther;
}

absl::Status Malformed() { return BadFile("it is not in ONNX's binary format"); }

class Slimmer {
 public:
  Slimmer(const Bytes& file, std::vector<Bytes>& skipped) : file_(file), skipped_(skipped) {}

  // Appends the message in [at, end) to `out`, less its large raw_data.
  absl::Status Slim(Part message, uint64_t at, uint64_t end, int depth, std::string& out) {
    if (depth > 3 * (kMaxGraphDepth + 2)) {
      return OverLimit("its subgraphs nest more than ", kMaxGraphDepth, " deep");
    }
    while (at < end) {
      ASSIGN_OR_RETURN(const Field field, ReadField(at, end, message));
      const uint64_t stop = field.start + field.length;
      const Part part = field.length > kLarge ? PartOf(message, field.number) : Part::kOther;
      if (part == Part::kOther) {
        RETURN_IF_ERROR(Copy(at, stop - at, out));
      } else if (part == Part::kRawData) {
        out += Skip(field);
      } else {
        std::string inner;
        RETURN_IF_ERROR(Slim(part, field.start, stop, depth + 1, inner));
        out += FieldHeader(static_cast<int>(field.number), inner.size());
        out += inner;
      }
      at = stop;
    }
    return absl::OkStatus();
  }

 private:
  struct Field {
    uint32_t number = 0;
    uint64_t start = 0;  // Of the payload.
    uint64_t length = 0;
  };

  absl::StatusOr<Field> ReadField(uint64_t at, uint64_t end, Part message) {
    std::string header;
    RETURN_IF_ERROR(Copy(at, std::min(kLongestHeader, end - at), header));
    CodedInputStream stream(reinterpret_cast<const uint8_t*>(header.data()),
                            static_cast<int>(header.size()));
    const uint32_t tag = stream.ReadTag();
    const uint32_t wire_type = tag & 7U;
    Field field{.number = tag >> 3U};
    uint64_t varint = 0;
    if (wire_type == 1 || wire_type == 5) {
      field.length = wire_type == 1 ? 8 : 4;
    } else if (tag == 0 || (wire_type != 0 && wire_type != 2) || !stream.ReadVarint64(&varint)) {
      return Malformed();
    } else if (wire_type == 2) {
      field.length = varint;
    }
    field.start = at + stream.CurrentPosition();
    if (field.length <= end - field.start) return field;
    if (message != Part::kModel || PartOf(message, field.number) != Part::kGraph)
      return Malformed();
    return BadFile("it is truncated: it ends after ", Count(end, "byte"), ", but its graph needs ",
                   Count(field.length, "byte"), ". Download or copy it again");
  }

  // Reads through a window, since most fields are tiny.
  absl::Status Copy(uint64_t at, uint64_t length, std::string& out) {
    if (out.size() + length > std::numeric_limits<int32_t>::max()) {
      return OverLimit("it holds over 2 GiB besides raw weights. Save it with external data");
    }
    if (at < window_start_ || at + length > window_start_ + window_.size()) {
      ASSIGN_OR_RETURN(window_, file_.Sub(at, std::max(length, kWindow)).Read());
      window_start_ = at;
    }
    out.append(window_, at - window_start_, length);
    return absl::OkStatus();
  }

  std::string Skip(const Field& raw_data) {
    onnx::TensorProto mark;
    auto* entry = mark.add_external_data();
    entry->set_key(kSkippedKey);
    entry->set_value(Text(skipped_.size()));
    skipped_.push_back(file_.Sub(raw_data.start, raw_data.length));
    return mark.SerializeAsString();
  }

  const Bytes& file_;
  std::vector<Bytes>& skipped_;
  std::string window_;
  uint64_t window_start_ = 0;
};

}  // namespace

absl::Status ParseLazily(const Bytes& file, onnx::ModelProto& model, std::vector<Bytes>& skipped) {
  std::string slim;
  RETURN_IF_ERROR(Slimmer(file, skipped).Slim(Part::kModel, 0, file.size(), 0, slim));
  if (model.ParseFromString(slim)) return absl::OkStatus();
  return BadFile("it is damaged, or its subgraphs nest more than ", kMaxGraphDepth, " deep");
}

std::optional<size_t> SkippedIndex(const onnx::TensorProto& tensor) {
  for (const auto& entry : tensor.external_data()) {
    size_t index = 0;
    if (entry.key() == kSkippedKey && absl::SimpleAtoi(entry.value(), &index)) return index;
  }
  return std::nullopt;
}

void ShiftSkippedIndex(onnx::TensorProto& tensor, size_t count) {
  const std::optional<size_t> index = SkippedIndex(tensor);
  for (auto& entry : *tensor.mutable_external_data()) {
    if (index && entry.key() == kSkippedKey) entry.set_value(std::to_string(*index + count));
  }
}

std::string FieldHeader(int field, uint64_t length) {
  std::array<uint8_t, kLongestHeader> buffer = {};
  uint8_t* end = CodedOutputStream::WriteTagToArray(field * 8 + 2, buffer.data());
  end = CodedOutputStream::WriteVarint64ToArray(length, end);
  return {buffer.data(), end};
}

}  // namespace onnxgrad
