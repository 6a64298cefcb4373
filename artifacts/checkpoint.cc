#include "artifacts/checkpoint.h"

#include <set>

#include "ir/limits.h"
#include "ir/text.h"

namespace onnxgrad {

std::optional<std::string> CheckTensors(const Checkpoint& checkpoint, bool (*holds)(DType)) {
  std::set<std::string> names;
  for (const StoredTensor& stored : checkpoint.tensors) {
    const Tensor& tensor = *stored.tensor;
    const auto fault = [&stored](const auto&... parts) {
      return Text("tensor ", Quote(stored.name), " ", parts...);
    };
    if (!names.insert(stored.name).second) return fault("occurs twice");
    if (!holds(tensor.dtype)) return fault("is ", tensor.dtype, ", which the format cannot hold");
    if (checkpoint.nominal) continue;
    if (std::ssize(tensor.dims) > kMaxRank) return fault("has more than ", kMaxRank, " dims");
    const std::optional<uint64_t> size = ByteSize(tensor.dtype, tensor.dims);
    if (!size) return fault("has the impossible dims ", tensor.dims);
    if (tensor.data.size() != *size) {
      return fault("has ", Count(tensor.data.size(), "byte"), ", but ", TypeOf(tensor), " needs ",
                   *size);
    }
  }
  return std::nullopt;
}

}  // namespace onnxgrad
