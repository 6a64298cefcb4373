#include "parameters/adapters/add.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "base/dtype.h"
#include "ir/rewrite.h"
#include "onnx_io/expand.h"
#include "passes/stop_gradient.h"

namespace onnxgrad {
namespace {

// Each block of a tensor has a generator of its own, so changing this changes the initial values.
constexpr uint64_t kBlockElements = uint64_t{1} << 16U;

// Uniform in (-bound, bound). The standard fixes the output of the engine and of seed_seq, but not
// that of its distributions.
template <typename Real>
std::string UniformBlock(std::vector<uint32_t> seeds, uint64_t index, uint64_t count,
                         double bound) {
  seeds.push_back(static_cast<uint32_t>(index));
  std::seed_seq sequence(seeds.begin(), seeds.end());
  std::mt19937 engine(sequence);
  std::string block(count * sizeof(Real), '\0');
  for (uint64_t i = 0; bound > 0 && i < count; ++i) {
    const int64_t odd = 2 * static_cast<int64_t>(engine()) + 1 - (int64_t{1} << 32U);
    const Real number = static_cast<float>(static_cast<double>(odd) * 0x1p-32 * bound);
    std::memcpy(&block[i * sizeof(Real)], &number, sizeof(Real));
  }
  return block;
}

TensorPtr UniformTensor(DType dtype, const Ints& dims, double bound,
                        const std::vector<uint32_t>& seeds) {
  const uint64_t count = ElementCount(dims).value_or(0);
  const uint64_t width = BitWidth(dtype) / 8;
  const auto fill = dtype == DType::kFloat64 ? UniformBlock<double> : UniformBlock<float>;
  const auto block = [=](uint64_t index) {
    return fill(seeds, index, std::min(kBlockElements, count - index * kBlockElements), bound);
  };
  return std::make_shared<const Tensor>(
      Tensor{dtype, dims, Bytes::Generated(count * width, kBlockElements * width, block)});
}

Value Transposed(Value matrix) { return Transpose(matrix, {1, 0}); }

// What the adapter adds to the product. merge.cc recognises this form.
Value Update(const WeightProduct& product, const Adapter& adapter, double scale) {
  Value x = Cast(product.x, adapter.a.dtype());
  if (product.x_is_transposed) x = Transposed(x);
  // A tied weight may be read the other way round than where its adapter got its shape.
  const bool is_reversed = product.rows_are_outputs != adapter.rows_are_outputs;
  const auto multiply = [&](Value factor, Value by) {
    if (is_reversed != product.weight_is_left) factor = Transposed(factor);
    return product.weight_is_left ? MatMul(factor, by) : MatMul(by, factor);
  };
  const Value narrow = multiply(is_reversed ? adapter.b : adapter.a, x) * (scale * product.alpha);
  return multiply(is_reversed ? adapter.a : adapter.b, narrow);
}

class Adaptation {
 public:
  Adaptation(Arena& arena, const std::vector<Adapter>& adapters, double scale,
             const std::vector<std::string>& stopped)
      : arena_(arena), scale_(scale), stopped_(stopped) {
    for (const Adapter& adapter : adapters) adapters_[adapter.weight.def()] = &adapter;
  }

  Values Run(const Values& roots, size_t first_id) {
    return Rewriter(arena_, [this](const Node& node, const Node&) { return Visit(node); })
        .Run(roots, first_id);
  }

 private:
  std::optional<Values> Visit(const Node& node) {
    if (AnyPoisoned(node.inputs)) return std::nullopt;
    const std::optional<WeightProduct> product = AsWeightProduct(node);
    const auto adapter = product ? adapters_.find(product->operand.weight.def()) : adapters_.end();
    if (!product || adapter == adapters_.end()) return std::nullopt;
    if (product->is_fused) {
      const size_t first_new = arena_.node_count();
      return Run(ExpandNode(node), first_new);
    }
    const Arena::Origin origin(arena_, Text(node.name, "/lora"),
                               [&node] { return Text("the adapter of ", Describe(node)); });
    // A nameless copy, since the output's name passes to the sum.
    const Value base = arena_.NewNode(node, {node.outputs[0].type()})->outputs[0];
    Adapter used = *adapter->second;
    const auto is_stopped = [this](Value value) {
      return std::ranges::count(stopped_, value.def()->name) > 0;
    };
    if (is_stopped(used.weight) || std::ranges::any_of(product->operand.steps, is_stopped)) {
      used.a = Stopped(used.a);
      used.b = Stopped(used.b);
    }
    return Values{base + Cast(Update(*product, used, scale_), base.dtype())};
  }

  Arena& arena_;
  double scale_;
  const std::vector<std::string>& stopped_;
  absl::flat_hash_map<const ValueDef*, const Adapter*> adapters_;
};

}  // namespace

Adapter MakeAdapter(const WeightProduct& product, const std::string& label,
                    const AdapterSettings& settings) {
  const Value weight = product.operand.weight;
  const auto seed = static_cast<uint64_t>(settings.seed);
  std::vector<uint32_t> seeds = {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32U)};
  for (const char letter : label) seeds.push_back(static_cast<unsigned char>(letter));
  // Updates vanish in 16-bit floats, so such a model gets float32 adapters.
  const DType dtype = AccumulatorType(product.x.dtype());
  const auto factor = [&](const char* suffix, const Ints& dims, double bound) {
    return weight.arena()->NewWeight(UniformTensor(dtype, dims, bound, seeds),
                                     weight.def()->name + suffix);
  };
  // The bound with which PyTorch starts a linear layer, and so PEFT its A.
  const double bound = 1 / std::sqrt(static_cast<double>(product.input_size));
  return {.weight = weight,
          .a = factor(kAdapterASuffix, {product.input_size, settings.rank}, bound),
          .b = factor(kAdapterBSuffix, {settings.rank, product.output_size}, 0),
          .rows_are_outputs = product.rows_are_outputs};
}

Values AddAdapters(Arena& arena, const Values& roots, const std::vector<Adapter>& adapters,
                   const AdapterSettings& settings, const std::vector<std::string>& stopped) {
  return Adaptation(arena, adapters, settings.alpha / static_cast<double>(settings.rank), stopped)
      .Run(roots, 0);
}

}  // namespace onnxgrad
