#include "parameters/adapters/add.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/random_tensor.h"
#include "ir/rewrite.h"
#include "onnx_io/expand.h"
#include "parameters/names.h"
#include "passes/stop_gradient.h"

namespace onnxgrad {
namespace {

Value Transposed(Value matrix) { return Transpose(matrix, {1, 0}); }

// The adapters of a fused weight's parts as one of a higher rank, which passes over the product
// once.
Adapter Joined(const std::vector<Adapter>& parts) {
  Values first_factors;
  Values second_factors;
  for (const auto& [site, a, b] : parts) {
    const Ints pads = {0, site->first_output, 0, site->layer.output_size - site->end_output};
    first_factors.push_back(a);
    second_factors.push_back(site->is_part() ? Op("Pad", {b, pads}) : b);
  }
  return {parts[0].site, Concat(first_factors, 1), Concat(second_factors, 0)};
}

// What the adapter adds to the product.
Value ProductUpdate(const WeightProduct& product, const Adapter& adapter, double scale) {
  const AdapterSite& site = *adapter.site;
  Value x = Cast(product.x, adapter.a.dtype());
  if (product.x_is_transposed) x = Transposed(x);
  // A tied weight may be read the other way round than where its adapter got its shape.
  const bool is_reversed = product.rows_are_outputs != site.layer.rows_are_outputs;
  const auto multiply = [&](Value factor, Value by) {
    if (is_reversed != product.weight_is_left) factor = Transposed(factor);
    return product.weight_is_left ? MatMul(factor, by) : MatMul(by, factor);
  };
  const Value narrow = multiply(is_reversed ? adapter.b : adapter.a, x) * (scale * product.alpha);
  return multiply(is_reversed ? adapter.a : adapter.b, narrow);
}

Value Update(const Node& node, const WeightProduct& layer, const Adapter& adapter, double scale) {
  if (layer.kind == LayerKind::kLinear) return ProductUpdate(layer, adapter, scale);
  if (layer.kind == LayerKind::kEmbedding)
    return MatMul(Gather(adapter.a, layer.x) * scale, adapter.b);
  const Value narrow = Op("Conv", {Cast(layer.x, adapter.a.dtype()), adapter.a}, node.attributes);
  return Op("Conv", {narrow * scale, adapter.b});
}

class Adaptation {
 public:
  Adaptation(Arena& arena, const std::vector<Adapter>& adapters, double scale,
             const std::vector<std::string>& stopped)
      : arena_(arena), scale_(scale), stopped_(stopped) {
    for (const Adapter& adapter : adapters)
      adapters_[{adapter.site->weight().def(), adapter.site->layer.kind}].push_back(adapter);
  }

  Values Run(const Values& roots, size_t first_id) {
    return Rewriter(arena_, [this](const Node& node, const Node&) { return Visit(node); })
        .Run(roots, first_id);
  }

 private:
  std::optional<Values> Visit(const Node& node) {
    if (AnyPoisoned(node.inputs)) return std::nullopt;
    const std::optional<WeightProduct> layer = AsWeightLayer(node);
    if (!layer) return std::nullopt;
    const auto adapters = adapters_.find({layer->operand.weight.def(), layer->kind});
    if (adapters == adapters_.end()) return std::nullopt;
    if (layer->is_fused) {
      const size_t first_new = arena_.node_count();
      return Run(ExpandNode(node), first_new);
    }
    const Arena::Origin origin(arena_, Text(node.name, "/lora"),
                               [&node] { return Text("the adapter of ", Describe(node)); });
    // A nameless copy, since the output's name passes to the sum.
    const Value sum = arena_.NewNode(node, {node.outputs[0].type()})->outputs[0];
    const auto is_stopped = [this](Value value) {
      return std::ranges::count(stopped_, value.def()->name) > 0 ||
             (Producer(value) != nullptr && IsStopGradient(*Producer(value)));
    };
    Adapter used = Joined(adapters->second);
    if (is_stopped(layer->operand.weight) ||
        std::ranges::any_of(layer->operand.steps, is_stopped)) {
      used.a = Stopped(used.a);
      used.b = Stopped(used.b);
    }
    return Values{sum + Cast(Update(node, *layer, used, scale_), sum.dtype())};
  }

  Arena& arena_;
  double scale_;
  const std::vector<std::string>& stopped_;
  absl::flat_hash_map<std::pair<const ValueDef*, LayerKind>, std::vector<Adapter>> adapters_;
};

}  // namespace

Adapter MakeAdapter(const AdapterSite& site, const std::string& label,
                    const AdapterSettings& settings) {
  const WeightProduct& layer = site.layer;
  const Value weight = site.weight();
  // Updates vanish in 16-bit floats, so such a model gets float32 adapters.
  const Value real = layer.kind == LayerKind::kEmbedding ? weight : layer.x;
  const DType dtype = IsFloat(real.dtype()) ? AccumulatorType(real.dtype()) : DType::kFloat32;
  const std::string stem =
      site.is_part() ? JoinName(weight.def()->name, LeafOf(site.module)) : weight.def()->name;
  const auto factor = [&](const char* suffix, const Ints& dims, Start start) {
    start.seed = settings.seed;
    return weight.arena()->NewWeight(RandomTensor(dtype, dims, start, label), stem + suffix);
  };
  Ints a_dims = {layer.input_size, settings.rank};
  Ints b_dims = {settings.rank, site.end_output - site.first_output};
  if (layer.kind == LayerKind::kEmbedding) {
    return {&site, factor(".lora_embedding_A", a_dims, {}),
            factor(".lora_embedding_B", b_dims, {.deviation = 1})};
  }
  int64_t fan_in = layer.input_size;
  if (layer.kind == LayerKind::kConvolution) {
    a_dims = weight.def()->tensor->dims;
    fan_in = ElementCount(a_dims).value_or(0) / layer.output_size;
    a_dims[0] = settings.rank;
    b_dims = {layer.output_size, settings.rank};
    b_dims.resize(a_dims.size(), 1);
  }
  return {&site, factor(kAdapterASuffix, a_dims, StartOfLayer(fan_in)),
          factor(kAdapterBSuffix, b_dims, {})};
}

Values AddAdapters(Arena& arena, const Values& roots, const std::vector<Adapter>& adapters,
                   const AdapterSettings& settings, const std::vector<std::string>& stopped) {
  return Adaptation(arena, adapters, settings.alpha / static_cast<double>(settings.rank), stopped)
      .Run(roots, 0);
}

}  // namespace onnxgrad
