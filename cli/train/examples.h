// Cuts batches from a safetensors file of examples, which stays on disk.

#ifndef ONNXGRAD_CLI_TRAIN_EXAMPLES_H_
#define ONNXGRAD_CLI_TRAIN_EXAMPLES_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/tensor.h"

namespace onnxgrad::cli {

struct BatchTensor {
  DType dtype = DType::kUndefined;
  Ints dims;
  std::string bytes;
};

// numpy saves float64 and, on some systems, int32 unless it is told otherwise. This converts floats
// to floats and integers to integers, and refuses values that do not fit. Other pairs stay.
absl::Status ConvertTo(DType wanted, BatchTensor& tensor);

class Examples {
 public:
  struct Order {
    int64_t batch_size = 1;
    std::optional<uint64_t> seed;  // Of the shuffle.
    int64_t group = 1;             // That many neighbours stay together, in each batch.
  };

  // Takes the tensors of those names. A scalar is the same in each batch.
  static absl::StatusOr<Examples> Read(const Bytes& file, const std::vector<std::string>& names,
                                       const Order& order);

  int64_t count() const { return count_; }
  const std::vector<std::string>& unused() const { return unused_; }

  // The batch that follows that many examples. It depends on nothing else, so a run can resume.
  // A `size` other than 0 takes the place of the order's.
  absl::StatusOr<std::vector<BatchTensor>> BatchAfter(int64_t seen, int64_t size = 0);

 private:
  int64_t RowAt(int64_t position);

  std::vector<TensorPtr> tensors_;
  std::vector<std::string> unused_;
  Order order_;
  int64_t count_ = 0;
  int64_t pass_ = -1;  // The one for which `groups_` is shuffled.
  Ints groups_;
};

}  // namespace onnxgrad::cli

#endif  // ONNXGRAD_CLI_TRAIN_EXAMPLES_H_
