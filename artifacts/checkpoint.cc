#include "artifacts/checkpoint.h"

#include <set>

#include "ir/limits.h"
#include "ir/text.h"

namespace onnxgrad {
namespace {

std::optional<std::string> CheckTensor(const Tensor& tensor, bool nominal, bool (*holds)(DType)) {
  if (!holds(tensor.dtype)) return Text("is ", tensor.dtype, ", which the format cannot hold");
  if (nominal) return std::nullopt;
  if (std::ssize(tensor.dims) > kMaxRank) return Text("has more than ", kMaxRank, " dims");
  const std::optional<uint64_t> size = ByteSize(tensor.dtype, tensor.dims);
  if (!size) return Text("has the impossible dims ", tensor.dims);
  if (tensor.data.size() == *size) return std::nullopt;
  return Text("has ", Count(tensor.data.size(), "byte"), ", but ", TypeOf(tensor), " needs ",
              *size);
}

}  // namespace

std::optional<std::string> CheckTensors(const Checkpoint& checkpoint, bool (*holds)(DType)) {
  std::set<std::string> names;
  for (const StoredTensor& stored : checkpoint.tensors) {
    const Tensor& tensor = *stored.tensor;
    const auto fault = [&stored](const auto&... parts) {
      return Text("tensor ", Quote(stored.name), " ", parts...);
    };
    if (!names.insert(stored.name).second) return fault("occurs twice");
    if (const auto found = CheckTensor(tensor, checkpoint.nominal, holds)) return fault(*found);
    if (stored.optimizer_state.size() > (checkpoint.nominal ? 0 : kMostOptimizerState)) {
      return fault("has more optimizer state than the format holds");
    }
    for (const TensorPtr& state : stored.optimizer_state) {
      if (state->dims != tensor.dims) return fault("has optimizer state of another shape");
      if (const auto found = CheckTensor(*state, /*nominal=*/false, holds)) {
        return fault("has optimizer state that ", *found);
      }
    }
  }
  return std::nullopt;
}

}  // namespace onnxgrad
