#include "examples.h"

#include <Eigen/Core>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <utility>

#include "base/status.h"
#include "checkpoint/checkpoint.h"

namespace onnxgrad::cli {
namespace {

void VisitConvertible(DType dtype, const auto& visit) {
  if (dtype == DType::kFloat16) visit(Eigen::half{});
  if (dtype == DType::kFloat32) visit(float{});
  if (dtype == DType::kFloat64) visit(double{});
  if (dtype == DType::kUint8) visit(uint8_t{});
  if (dtype == DType::kInt16) visit(int16_t{});
  if (dtype == DType::kUint16) visit(uint16_t{});
  if (dtype == DType::kUint32) visit(uint32_t{});
  if (dtype == DType::kInt32) visit(int32_t{});
  if (dtype == DType::kInt64) visit(int64_t{});
}

template <typename From, typename To>
absl::Status Convert(DType wanted, BatchTensor& tensor) {
  const size_t count = tensor.bytes.size() / sizeof(From);
  std::string converted(count * sizeof(To), '\0');
  for (size_t i = 0; i < count; ++i) {
    From given{};
    std::memcpy(static_cast<void*>(&given), &tensor.bytes[i * sizeof(From)], sizeof(From));
    const auto exact = static_cast<double>(given);
    To element{};
    if constexpr (std::is_integral_v<To>) {
      element = static_cast<To>(given);
    } else {
      element = static_cast<To>(exact);
    }
    const auto kept = static_cast<double>(element);
    if (std::is_integral_v<To> ? kept != exact : std::isfinite(exact) && !std::isfinite(kept))
      return Refusal("the value ", exact, " does not fit into ", wanted,
                     ". Scale or correct the data.");
    std::memcpy(&converted[i * sizeof(To)], &element, sizeof(To));
  }
  tensor = {wanted, tensor.dims, std::move(converted)};
  return absl::OkStatus();
}

}  // namespace

absl::Status ConvertTo(DType wanted, BatchTensor& tensor) {
  absl::Status status;
  if (wanted == tensor.dtype) return status;
  VisitConvertible(tensor.dtype, [&]<typename From>(From) {
    VisitConvertible(wanted, [&]<typename To>(To) {
      if constexpr (std::is_integral_v<From> == std::is_integral_v<To>)
        status = Convert<From, To>(wanted, tensor);
    });
  });
  return status;
}

absl::StatusOr<Examples> Examples::Read(const Bytes& file, const std::vector<std::string>& names,
                                        const Order& order) {
  if (!IsSafetensors(file))
    return BadFile("it is not in the safetensors format. Save the examples in that format.");
  ASSIGN_OR_RETURN(const Checkpoint content, ReadSafetensors(file));
  std::map<std::string, TensorPtr> held;
  for (const StoredTensor& stored : content.tensors) held[stored.name] = stored.tensor;

  Examples examples;
  examples.order_ = order;
  const std::string* first = nullptr;
  bool is_empty = true;
  for (const std::string& name : names) {
    const auto entry = held.extract(name);
    if (!entry) {
      return Refusal("it lacks ", Quote(name), ". Save one tensor for each of ",
                     QuoteAll(names, names.size()), ".");
    }
    const Tensor& tensor = *examples.tensors_.emplace_back(entry.mapped());
    if (tensor.dims.empty()) continue;
    is_empty &= tensor.data.size() == 0;
    if (first == nullptr) first = &name, examples.count_ = tensor.dims[0];
    if (tensor.dims[0] != examples.count_) {
      return Refusal("it has ", Count(examples.count_, "example"), " in ", Quote(*first), ", but ",
                     tensor.dims[0], " in ", Quote(name), ". Put them along each first axis.");
    }
  }
  if (is_empty) return Refusal("it has no examples. Put them along each tensor's first axis.");
  if (examples.count_ % order.group != 0 || order.batch_size % order.group != 0) {
    return Refusal("the loss takes examples in groups of ", order.group, ". Make their number (",
                   examples.count_, ") and --batch-size (", order.batch_size, ") multiples of it.");
  }
  for (const auto& [name, tensor] : held) examples.unused_.push_back(name);
  return examples;
}

int64_t Examples::RowAt(int64_t position) {
  const int64_t row = position % count_;
  if (!order_.seed) return row;
  if (const int64_t pass = position / count_; std::exchange(pass_, pass) != pass) {
    // Unlike std::shuffle, this gives one order on every platform.
    std::seed_seq seed = {*order_.seed, *order_.seed >> 32U, static_cast<uint64_t>(pass)};
    std::mt19937_64 random(seed);
    groups_.resize(count_ / order_.group);
    std::iota(groups_.begin(), groups_.end(), 0);
    for (size_t i = 1; i < groups_.size(); ++i) std::swap(groups_[i], groups_[random() % (i + 1)]);
  }
  return groups_[row / order_.group] * order_.group + row % order_.group;
}

absl::StatusOr<std::vector<BatchTensor>> Examples::BatchAfter(int64_t seen, int64_t size) {
  const int64_t batch_size = size == 0 ? order_.batch_size : size;
  constexpr uint64_t kLargestBatch = uint64_t{64} << 30U;
  std::vector<BatchTensor> batch;
  for (const TensorPtr& tensor : tensors_) {
    BatchTensor& part = batch.emplace_back(BatchTensor{tensor->dtype, tensor->dims});
    if (part.dims.empty()) {
      ASSIGN_OR_RETURN(part.bytes, tensor->data.Read());
      continue;
    }
    part.dims[0] = batch_size;
    const uint64_t bytes = ByteSize(part.dtype, part.dims).value_or(UINT64_MAX);
    if (bytes > kLargestBatch)
      return OverLimit("a batch takes over ", ByteCount(kLargestBatch), ". Lower --batch-size.");
    part.bytes.reserve(bytes);
  }
  // Rows that follow each other in the file are read at once.
  for (int64_t done = 0, rows = 0; done < batch_size; done += rows) {
    const int64_t first = RowAt(seen + done);
    rows = 1;
    while (done + rows < batch_size && RowAt(seen + done + rows) == first + rows) ++rows;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (batch[i].dims.empty()) continue;
      const Bytes& data = tensors_[i]->data;
      const uint64_t row_size = data.size() / count_;
      ASSIGN_OR_RETURN(const std::string read, data.Sub(first * row_size, rows * row_size).Read());
      batch[i].bytes += read;
    }
  }
  return batch;
}

}  // namespace onnxgrad::cli
