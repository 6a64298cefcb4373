#include "export/same_padding.h"

#include <algorithm>

#include "targets/runtimes/explicit_padding.h"

namespace onnxgrad {
namespace {

// `pads` is as for Pad, whose first two axes a window does not cover.
void SetPads(onnx::NodeProto& node, const Ints& pads) {
  auto& attributes = *node.mutable_attribute();
  const auto dropped = std::remove_if(attributes.begin(), attributes.end(), [](const auto& old) {
    return IsOneOf(old.name(), {"auto_pad", "pads", "ceil_mode"});
  });
  attributes.erase(dropped, attributes.end());
  onnx::AttributeProto& attribute = *node.add_attribute();
  attribute.set_name("pads");
  attribute.set_type(onnx::AttributeProto::INTS);
  for (size_t i = 0; i < pads.size(); ++i) {
    if (i % (pads.size() / 2) >= 2) attribute.add_ints(pads[i]);
  }
}

// For sizes that only the run knows.
absl::Status PadBefore(Editor& editor, const Editor::Site& site, const Node& node) {
  if (node.Is("AveragePool") && View(node).Int("count_include_pad") == 0)
    return Obstacle("kernels disagree on the padding of ", Describe(node));
  std::vector<std::pair<std::string, Type>> operands;
  for (size_t i = 0; i < node.inputs.size() && node.inputs[i]; ++i)
    operands.emplace_back(site.node->input(static_cast<int>(i)), node.inputs[i].type());
  const auto padded = [&node](const Values& inputs) {
    Node twin = node;
    twin.inputs = inputs;
    const NodeView n(inputs[0].arena(), &twin);
    return PaddedInput(n, n.x(), DisputedSamePads(n));
  };
  ASSIGN_OR_RETURN(const std::string name,
                   editor.InsertBlock(site, operands, padded, site.node->output(0) + "/padding/"));
  site.node->set_input(0, name);
  return absl::OkStatus();
}

}  // namespace

absl::Status SettleSamePadding(Editor& editor, const Values& roots) {
  for (const Node* node : AllNodes(roots)) {
    if (!IsOneOf(node->op_type, {"Conv", "ConvInteger", "FusedConv", "AveragePool", "LpPool"}))
      continue;
    const Value pads = DisputedSamePads(View(*node));
    if (!pads) continue;
    const std::optional<Editor::Site> site = editor.SiteOf(*node);
    if (!site) return Obstacle("kernels disagree on the padding of ", Describe(*node));
    const std::optional<Ints> fixed = pads.constant_ints();
    if (!fixed) RETURN_IF_ERROR(PadBefore(editor, *site, *node));
    SetPads(*site->node, fixed.value_or(Ints(2 * node->inputs[0].rank())));
  }
  return absl::OkStatus();
}

}  // namespace onnxgrad
