// Low-rank adaptation: each product with a chosen weight W acts as if that were
// W + alpha / rank * A @ B, with A of [inputs, rank] and B of [rank, outputs]. The sum is never
// formed, so W may be quantized, and no gradient of its size is computed.

#ifndef ONNXGRAD_PARAMETERS_ADAPTERS_ADD_H_
#define ONNXGRAD_PARAMETERS_ADAPTERS_ADD_H_

#include <cstdint>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "parameters/adapters/sites.h"

namespace onnxgrad {

inline constexpr char kAdapterASuffix[] = ".lora_A";
inline constexpr char kAdapterBSuffix[] = ".lora_B";

struct AdapterSettings {
  int64_t rank = 8;
  double alpha = 16;
  int64_t seed = 0;
};

struct Adapter {
  const AdapterSite* site;
  Value a;
  Value b;
};

// One of its tensors is random and the other zero, as in PEFT. The values follow from the seed and
// `label` alone, on every platform. Each tensor's name is the weight's with a suffix.
Adapter MakeAdapter(const AdapterSite& site, const std::string& label,
                    const AdapterSettings& settings);

// Returns `roots` with the adapters at every layer of their sites. A layer that reads its
// weight through one of the `stopped` tensors gives the adapter no gradient either.
Values AddAdapters(Arena& arena, const Values& roots, const std::vector<Adapter>& adapters,
                   const AdapterSettings& settings, const std::vector<std::string>& stopped);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_ADAPTERS_ADD_H_
