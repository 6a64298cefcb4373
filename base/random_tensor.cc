#include "base/random_tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "base/dtype.h"

namespace onnxgrad {
namespace {

// Each block of a tensor has a generator of its own, so changing this changes the initial values.
constexpr uint64_t kBlockElements = uint64_t{1} << 16U;

// The standard fixes the output of the engine and of seed_seq, but not that of its distributions.
// This is in (-1, 1).
double Uniform(std::mt19937& engine) {
  return static_cast<double>(2 * static_cast<int64_t>(engine()) + 1 - (int64_t{1} << 32U)) *
         0x1p-32;
}

// A sum of twelve, since logarithms and cosines differ between platforms.
double Normal(std::mt19937& engine) {
  double sum = 0;
  for (int i = 0; i < 12; ++i) sum += Uniform(engine);
  return sum / 2;
}

template <typename Real>
std::string RandomBlock(std::vector<uint32_t> seeds, uint64_t index, uint64_t count,
                        const Start& start) {
  seeds.push_back(static_cast<uint32_t>(index));
  std::seed_seq sequence(seeds.begin(), seeds.end());
  std::mt19937 engine(sequence);
  std::string block(count * sizeof(Real), '\0');
  for (uint64_t i = 0; i < count; ++i) {
    double drawn = start.mean;
    if (start.bound != 0) drawn += Uniform(engine) * start.bound;
    if (start.deviation != 0) drawn += Normal(engine) * start.deviation;
    const Real number = static_cast<float>(drawn);
    std::memcpy(&block[i * sizeof(Real)], &number, sizeof(Real));
  }
  return block;
}

}  // namespace

TensorPtr RandomTensor(DType dtype, const Ints& dims, const Start& start,
                       const std::string& label) {
  const auto seed = static_cast<uint64_t>(start.seed.value_or(0));
  std::vector<uint32_t> seeds = {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32U)};
  for (const char letter : label) seeds.push_back(static_cast<unsigned char>(letter));
  const uint64_t count = ElementCount(dims).value_or(0);
  const uint64_t width = BitWidth(dtype) / 8;
  const auto fill = dtype == DType::kFloat64 ? RandomBlock<double> : RandomBlock<float>;
  const auto block = [=](uint64_t index) {
    return fill(seeds, index, std::min(kBlockElements, count - index * kBlockElements), start);
  };
  return std::make_shared<const Tensor>(
      Tensor{dtype, dims, Bytes::Generated(count * width, kBlockElements * width, block)});
}

Start StartOfLayer(int64_t inputs) { return {.bound = 1 / std::sqrt(static_cast<double>(inputs))}; }

}  // namespace onnxgrad
