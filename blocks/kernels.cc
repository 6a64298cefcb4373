#include "blocks/kernels.h"

#include <algorithm>

#include "blocks/convolution.h"
#include "blocks/expansions/expansions.h"
#include "blocks/indexing.h"
#include "blocks/normalize.h"

namespace onnxgrad {
namespace {

// Where the forward pass is inlined too, its sigmoid and its output are shared.
Values QuickGeluGrad(const NodeView& n) {
  const Value scaled = n.x(1) * n.Float("alpha", 1.702);
  const Value s = Sigmoid(scaled);
  return {n.x() * (s + scaled * s * (1 - s))};
}

Values ConvGrad(const NodeView& n) {
  const int64_t rank = n.x().rank();
  const bool fits =
      rank > 2 && n.x(1).rank() == rank && n.x(2).rank() == rank && n.Int("group", 1) > 0;
  const std::optional<Window> window = fits ? ReadWindow(n, rank - 2, n.x(2)) : std::nullopt;
  if (!window) return {n.builder().Fail("it describes no convolution")};
  const Sliding sliding(n, *window, n.x(1), n.x(), SpatialSizes(n.x(2)));
  return {sliding.Spread(n.x(), n.x(2)), sliding.WeightGradient(n.x(1), n.x()),
          ReduceSum(n.x(), AxesBesideChannels(n.x()), /*keep_dims=*/false)};
}

Values BatchNormInternal(const NodeView& n) {
  Attributes attributes = n.attributes();
  attributes.emplace("training_mode", 1);
  Values outputs =
      n.builder().Op("BatchNormalization", {n.inputs().begin(), n.inputs().end()}, attributes, 3);
  const Normalized batch = Normalize(n.x(), AxesBesideChannels(n.x()), n.Float("epsilon", 1e-5));
  outputs.insert(outputs.end(), {Flat(batch.mean), Flat(batch.inverse_deviation)});
  return outputs;
}

Values BatchNormalizationGrad(const NodeView& n) {
  const Value x = n.x(1);
  const Normalized batch{.centered = x - PerChannel(n.x(3), x),
                         .inverse_deviation = PerChannel(n.x(4), x)};
  return ChannelNormGradients(batch, n.x(2), n.x(), AxesBesideChannels(x));
}

const std::map<std::string, Expansion>& Bodies() {
  static const auto& bodies = *new std::map<std::string, Expansion>{
      {"SigmoidGrad", [](const NodeView& n) { return Values{n.x() * (n.x(1) * (1 - n.x(1)))}; }},
      {"TanhGrad", [](const NodeView& n) { return Values{n.x() * (1 - n.x(1) * n.x(1))}; }},
      {"QuickGeluGrad", QuickGeluGrad},
      {"ConvGrad", ConvGrad},
      {"BatchNormInternal", BatchNormInternal},
      {"BatchNormalizationGrad", BatchNormalizationGrad}};
  return bodies;
}

}  // namespace

Values Kernel(const std::string& op_type, const Operands& inputs, Attributes attributes,
              const Values& like) {
  std::vector<Type> types;
  for (const Value value : like) types.push_back(value.type());
  return like[0].builder().CustomOp(kMicrosoftDomain, op_type, inputs, std::move(attributes),
                                    types);
}

bool IsKernel(const std::string& domain, const std::string& op_type) {
  return domain == kMicrosoftDomain && Bodies().contains(op_type);
}

bool HasKernel(const Node& node) {
  const auto is_float32 = [](Value input) { return input.dtype() == DType::kFloat32; };
  return node.generated && IsKernel(node.domain, node.op_type) &&
         std::ranges::all_of(node.inputs, is_float32);
}

void AddKernelExpansions(Expansions& table) {
  for (const auto& [op_type, body] : Bodies()) table[{kMicrosoftDomain, op_type}] = body;
}

}  // namespace onnxgrad
