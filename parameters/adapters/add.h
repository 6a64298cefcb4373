// Low-rank adaptation: each product with a chosen weight W acts as if that were
// W + alpha / rank * A @ B, with A of [inputs, rank] and B of [rank, outputs]. The sum is never
// formed, so W may be quantized, and no gradient of its size is computed.

#ifndef ONNXGRAD_PARAMETERS_ADAPTERS_ADD_H_
#define ONNXGRAD_PARAMETERS_ADAPTERS_ADD_H_

#include <cstdint>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "parameters/weight_products.h"

namespace onnxgrad {

inline constexpr char kAdapterASuffix[] = ".lora_A";
inline constexpr char kAdapterBSuffix[] = ".lora_B";

struct AdapterSettings {
  int64_t rank = 8;
  double alpha = 16;
  int64_t seed = 0;
};

struct Adapter {
  Value weight;
  Value a;
  Value b;
  bool rows_are_outputs = false;  // If so, the weight gains the transpose of A @ B.
};

// The adapter for the weight of `product`. A is random and B is zero. A's values follow from the
// seed and `label` alone, on every platform.
Adapter MakeAdapter(const WeightProduct& product, const std::string& label,
                    const AdapterSettings& settings);

// Returns `roots` with the adapters at every product with their weights. A product that reads its
// weight through one of the `stopped` tensors gives the adapter no gradient either.
Values AddAdapters(Arena& arena, const Values& roots, const std::vector<Adapter>& adapters,
                   const AdapterSettings& settings, const std::vector<std::string>& stopped);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_ADAPTERS_ADD_H_
