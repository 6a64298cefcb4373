// Makes vectors of a network's features, for a new head and for the contrastive loss.

#ifndef ONNXGRAD_LOSS_POOLING_H_
#define ONNXGRAD_LOSS_POOLING_H_

#include <optional>
#include <string>
#include <vector>

#include "ir/model.h"
#include "onnxgrad/options.h"

namespace onnxgrad {

struct Pooling {
  int64_t feature_axis = 1;
  std::optional<Pool> pool;  // Without one, each token or pixel keeps its own vector.
  std::string mask_name;     // Of the input that tells tokens from padding, for a mean.
  Value mask;
};

// 1 for a tensor [time, batch, ...], as recurrent layers give it, and else 0. `inputs` are the
// model's.
int64_t ExampleAxis(Value x, const Ports& inputs);
Value ExamplesFirst(Value x, int64_t example_axis);

// `features` has at least two axes, and the examples on the first.
Pooling ChoosePooling(Value features, std::optional<Pool> pool, const Ports& inputs,
                      std::vector<std::string>& warnings);

// Widened, and with the features on the last axis.
Value Pooled(Value features, const Pooling& pooling);

}  // namespace onnxgrad

#endif  // ONNXGRAD_LOSS_POOLING_H_
