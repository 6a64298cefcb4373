#include "checkpoint/checkpoint.h"

#include <set>

#include "base/limits.h"
#include "base/text.h"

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

std::vector<std::string> UnnamedStateNames(size_t count) {
  if (count == 1) return {"momentum"};
  if (count == 2) return {"exp_avg", "exp_avg_sq"};
  return {};
}

std::vector<std::string> StateNames(const StoredTensor& stored) {
  const size_t count = stored.optimizer_state.size();
  return stored.state_names.size() == count ? stored.state_names : UnnamedStateNames(count);
}

std::optional<std::string> CheckTensors(const Checkpoint& checkpoint, bool (*holds)(DType)) {
  std::set<std::string> names;
  for (const StoredTensor& stored : checkpoint.tensors) {
    const Tensor& tensor = *stored.tensor;
    const auto fault = [&stored](const auto&... parts) {
      return Text("tensor ", Quote(stored.name), " ", parts...);
    };
    if (!names.insert(stored.name).second) return fault("occurs twice");
    if (const auto found = CheckTensor(tensor, checkpoint.nominal, holds)) return fault(*found);
    const std::vector<std::string> state_names = StateNames(stored);
    if (stored.optimizer_state.size() > (checkpoint.nominal ? 0 : state_names.size())) {
      return fault("has more optimizer state than the format holds");
    }
    const bool is_elementwise = state_names == UnnamedStateNames(state_names.size());
    for (const TensorPtr& state : stored.optimizer_state) {
      if (is_elementwise && state->dims != tensor.dims)
        return fault("has optimizer state of another shape");
      if (const auto found = CheckTensor(*state, /*nominal=*/false, holds)) {
        return fault("has optimizer state that ", *found);
      }
    }
  }
  return std::nullopt;
}

}  // namespace onnxgrad
