#include "checkpoint/finite.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "base/status.h"

namespace onnxgrad {
namespace {

// In each format, NaN and the infinities have all bits of the exponent set.
template <typename Bits>
bool NoneHasFullExponent(std::string_view elements, Bits exponent) {
  Bits found = 0;  // Without an early exit, the loop is vectorized.
  for (size_t at = 0; at + sizeof(Bits) <= elements.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &elements[at], sizeof(Bits));
    found |= static_cast<Bits>((bits & exponent) == exponent);
  }
  return found == 0;
}

// True for a type that is no float of 16 bits or more.
bool AreFinite(DType dtype, std::string_view elements) {
  if (dtype == DType::kFloat16) return NoneHasFullExponent<uint16_t>(elements, 0x7c00);
  if (dtype == DType::kBfloat16) return NoneHasFullExponent<uint16_t>(elements, 0x7f80);
  if (dtype == DType::kFloat32) return NoneHasFullExponent<uint32_t>(elements, 0x7f800000);
  return dtype != DType::kFloat64 || NoneHasFullExponent<uint64_t>(elements, 0x7ff0000000000000);
}

absl::StatusOr<bool> IsFiniteTensor(const Tensor& tensor) {
  constexpr uint64_t kChunk = uint64_t{1} << 20U;
  for (uint64_t at = 0; at < tensor.data.size(); at += kChunk) {
    ASSIGN_OR_RETURN(const std::string chunk, tensor.data.Sub(at, kChunk).Read());
    if (!AreFinite(tensor.dtype, chunk)) return false;
  }
  return true;
}

}  // namespace

absl::Status CheckFinite(const Checkpoint& checkpoint, const char* consequence) {
  for (const StoredTensor& stored : checkpoint.tensors) {
    // A frozen tensor may be a mask of infinities.
    if (!stored.trainable || checkpoint.nominal) continue;
    std::vector<TensorPtr> tensors = stored.optimizer_state;
    tensors.push_back(stored.tensor);
    for (const TensorPtr& tensor : tensors) {
      ASSIGN_OR_RETURN(const bool is_finite, IsFiniteTensor(*tensor));
      if (is_finite) continue;
      return Refusal(
          tensor == stored.tensor ? "the parameter " : "the optimizer's state for ",
          Quote(stored.name), " holds NaN or infinity, so ", consequence,
          ". Go on from an earlier checkpoint, with a lower learning rate. If the ",
          "model itself has such values there, generate with that tensor in `--frozen`.");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckFiniteForExport(Checkpoint checkpoint, const Manifest& manifest) {
  for (StoredTensor& stored : checkpoint.tensors) {
    stored.trainable = stored.trainable || std::ranges::count(manifest.statistics, stored.name,
                                                              &Report::Entry::name) > 0;
  }
  return CheckFinite(checkpoint, "nothing is exported");
}

}  // namespace onnxgrad
