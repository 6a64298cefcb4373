// ONNX Runtime GenAI's model builder gives all architectures the same names, such as
// "model.layers.0.attn.o_proj.MatMul.weight", and packs q, k and v into one weight. Only the
// genai_config.json beside the model tells which architecture it was.

#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "parameters/exporter.h"
#include "parameters/names.h"
#include "parameters/weight_products.h"

namespace onnxgrad {
namespace {

// "" if it cannot be told.
std::string Architecture(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "genai_config.json";
  std::error_code ignored;
  if (folder.empty() || !std::filesystem::is_regular_file(path, ignored)) return "";
  const auto config =
      nlohmann::json::parse(std::ifstream(path), nullptr, /*allow_exceptions=*/false);
  const nlohmann::json::json_pointer type("/model/type");
  return config.contains(type) && config[type].is_string() ? config[type].get<std::string>() : "";
}

// Whether ModuleName is right for the architecture. Others call their layers differently, or hold
// the decoder within a model for pictures or speech.
bool HasKnownModules(const std::string& architecture) {
  return IsOneOf(architecture,
                 {"ernie4_5", "gemma", "gemma2", "gemma3_text", "gptoss", "granite",
                  "granitemoehybrid", "hunyuandensev1", "lfm2", "lfm2_moe", "llama", "mistral",
                  "nemotron", "olmo", "phi", "phi3", "qwen2", "qwen3", "smollm3"});
}

// Hugging Face's name for the layer, or "" if the builder did not name the weight.
std::string ModuleName(Value weight, const std::string& architecture) {
  const std::string name = weight.def()->name;
  const size_t end = name.find(".MatMul.weight");
  if (end == std::string::npos) return "";
  std::string module = absl::StrReplaceAll(name.substr(0, end), {{".attn.", ".self_attn."}});
  if (architecture == "phi") return absl::StrReplaceAll(module, {{".o_proj", ".dense"}});
  if (architecture == "granitemoehybrid") {
    return absl::StrReplaceAll(module, {{".mlp.gate_proj", ".shared_mlp.input_linear"},
                                        {".mlp.up_proj", ".shared_mlp.input_linear"},
                                        {".mlp.gate_up_proj", ".shared_mlp.input_linear"},
                                        {".mlp.down_proj", ".shared_mlp.output_linear"}});
  }
  if (architecture.starts_with("lfm2")) {
    return absl::StrReplaceAll(module, {{".o_proj", ".out_proj"},
                                        {".mlp.gate_proj", ".feed_forward.w1"},
                                        {".mlp.up_proj", ".feed_forward.w3"},
                                        {".mlp.gate_up_proj", ".feed_forward.w1_w3"},
                                        {".mlp.down_proj", ".feed_forward.w2"}});
  }
  if (architecture != "phi3") return module;
  const std::string leaf = LeafOf(module);
  if (IsOneOf(leaf, {"q_proj", "k_proj", "v_proj"})) return JoinName(ModuleOf(module), "qkv_proj");
  return IsOneOf(leaf, {"gate_proj", "up_proj"}) ? JoinName(ModuleOf(module), "gate_up_proj")
                                                 : module;
}

// The sizes of the parts into which the node cuts the `size` features of its first input.
Ints PartSizes(const Node& node, int64_t size) {
  const NodeView n = View(node);
  Ints sizes;
  if (node.Is("Split")) {
    for (const Value part : node.outputs) sizes.push_back(part.dim(-1).constant().value_or(0));
  } else if (const int64_t heads = n.Int("num_heads"), shared = n.Int("kv_num_heads");
             !n.x(1) && heads > 0 && shared > 0 && heads <= size && shared <= size) {
    const int64_t width = size / (heads + 2 * shared);
    sizes = {heads * width, shared * width, shared * width};
  }
  return sizes;
}

// Replaces the module of a packed weight that `node` takes apart by those that it was made of.
void Unpack(const Node& node, ExportRecord& record) {
  const Node* source = Producer(View(node).x());
  if (source != nullptr && source->Is("Add")) source = Producer(source->inputs[0]);
  const auto product = source == nullptr ? std::nullopt : AsWeightProduct(*source);
  if (!product) return;
  std::vector<SourceModule>& modules = record.modules[product->operand.weight.def()];
  if (modules.size() != 1) return;
  const std::string packed = modules[0].name;
  using Names = std::vector<std::string>;
  const Names leaves = packed.ends_with(".self_attn.qkv_proj") ? Names{"q_proj", "k_proj", "v_proj"}
                       : packed.ends_with(".mlp.gate_up_proj") ? Names{"gate_proj", "up_proj"}
                       : packed.ends_with(".feed_forward.w1_w3") ? Names{"w1", "w3"}
                                                                 : Names{};
  const Ints sizes = PartSizes(node, product->output_size);
  if (sizes.size() != leaves.size()) return;
  std::vector<SourceModule> parts;
  int64_t end = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    parts.push_back({.name = JoinName(ModuleOf(packed), leaves[i]),
                     .first_output = end,
                     .end_output = end + sizes[i]});
    end += sizes[i];
  }
  if (end == product->output_size) modules = std::move(parts);
}

void ReadGenai(const ExportedFile& file, ExportRecord& record) {
  if (file.proto.producer_name() != "onnxruntime-genai") return;
  const std::string architecture = Architecture(file.folder);
  // These call their layers quite differently, or order the outputs of packed ones otherwise.
  for (const char* other : {"chatglm", "internlm", "phi3small"}) {
    if (architecture.starts_with(other)) return;
  }
  for (const Node* node : file.nodes) {
    const std::optional<WeightProduct> layer = AsWeightLayer(*node);
    if (!layer) continue;
    const Value weight = layer->operand.weight;
    if (layer->kind == LayerKind::kLinear) {
      if (std::string name = ModuleName(weight, architecture); !name.empty())
        record.modules[weight.def()].push_back({.name = std::move(name)});
    } else if (node->name.starts_with("/model/embed_tokens/")) {
      record.modules[weight.def()].push_back({.name = "model.embed_tokens", .is_embedding = true});
    }
  }
  for (const Node* node : file.nodes) {
    if (architecture != "phi3" && (node->Is("Split") || node->IsMicrosoft("GroupQueryAttention")))
      Unpack(*node, record);
  }
  for (auto& [weight, modules] : record.modules) {
    // The builder has its own name for a mixture of experts, and so for its router.
    for (SourceModule& module : modules)
      module.is_assumed = !HasKnownModules(architecture) || absl::StrContains(module.name, ".moe.");
  }
}

}  // namespace

Exporter GenaiExporter() { return {ReadGenai}; }

}  // namespace onnxgrad
