// Makes vectors of a network's features, for a new head and for the contrastive loss.

#ifndef ONNXGRAD_LOSS_POOLING_H_
#define ONNXGRAD_LOSS_POOLING_H_

#include <optional>

#include "loss/padding.h"
#include "onnxgrad/options.h"

namespace onnxgrad {

struct Pooling {
  int64_t feature_axis = 1;
  std::optional<Pool> pool;        // Without one, each token or pixel keeps its own vector.
  std::optional<Padding> padding;  // For a mean.
};

// 1 for a tensor [time, batch, ...], as recurrent layers give it, and else 0. `inputs` are the
// model's.
int64_t ExampleAxis(Value x, const Ports& inputs);
Value ExamplesFirst(Value x, int64_t example_axis);

// `features` has at least two axes, and the examples on the first. `feature_axis` is given where
// the caller knows it.
absl::StatusOr<Pooling> ChoosePooling(Value features, const ImportedModel& model,
                                      const Options& options,
                                      std::optional<int64_t> feature_axis = std::nullopt);

// Widened, and with the features on the last axis.
Value Pooled(Value features, const Pooling& pooling);

}  // namespace onnxgrad

#endif  // ONNXGRAD_LOSS_POOLING_H_
