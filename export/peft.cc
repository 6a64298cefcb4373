#include "export/peft.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "base/matrix.h"
#include "checkpoint/checkpoint.h"
#include "export/trained_weights.h"

namespace onnxgrad {
namespace {

using Json = nlohmann::ordered_json;

// A module has several adapters where the file keeps apart what PyTorch packs. They share their A.
using Modules = std::map<std::string, std::vector<TrainedAdapter>>;

// The file of an encoder names its layers from the encoder, but PEFT from the whole model, in which
// the encoder lies beside the decoder.
absl::Status CompleteEncoderNames(const ExportJob& job, std::vector<TrainedAdapter>& adapters) {
  const auto& original = job.set.manifest.value().original;
  const auto is_decoders = [](const PortInfo& input) { return input.name.starts_with("decoder_"); };
  if (!original || original->other_files.empty() ||
      std::ranges::none_of(EvalInputs(job), is_decoders))
    return absl::OkStatus();
  std::optional<std::string> parent;
  std::vector<std::string*> of_encoder;
  for (TrainedAdapter& adapter : adapters) {
    std::string& module = adapter.info.module;
    if (const size_t end = module.find("decoder."); end != std::string::npos) {
      parent = module.substr(0, end);
    } else if (module.find_first_of("0123456789") != std::string::npos &&
               !absl::StrContains(module, "encoder.")) {  // A head has no number.
      of_encoder.push_back(&module);
    }
  }
  for (std::string* module : of_encoder) {
    if (!parent) {
      return Refusal("`--format peft`: the model does not tell the full name of the encoder's ",
                     Quote(*module), ". Adapt the decoder too, or export the whole model.");
    }
    *module = Text(*parent, "encoder.", *module);
  }
  return absl::OkStatus();
}

absl::StatusOr<Modules> ByModule(const std::vector<TrainedAdapter>& adapters) {
  Modules modules;
  std::vector<std::string> nameless;
  for (const TrainedAdapter& adapter : adapters) {
    std::vector<TrainedAdapter>& parts = modules[adapter.info.module];
    parts.push_back(adapter);
    if (adapter.info.module.empty() || parts.front().info.a != adapter.info.a)
      nameless.push_back(adapter.info.weight);
  }
  if (nameless.empty()) return modules;
  return Refusal("`--format peft`: the model does not tell which one PyTorch module each of ",
                 QuoteAll(nameless, 3), " belongs to. Adapt a packed weight by its parts, such as ",
                 "'*q_proj*', and keep a GenAI model beside its genai_config.json; or give ",
                 "`--format onnx-adapter`.");
}

void AddTensors(const std::string& module, const std::vector<TrainedAdapter>& parts,
                std::vector<StoredTensor>& tensors) {
  const TrainedAdapter& first = parts.front();
  TensorPtr a = first.a;
  TensorPtr b = first.b;
  if (first.info.kind != "convolution") {
    const int64_t rank = a->dims[1];
    int64_t outputs = 0;
    std::vector<MatrixBlock> blocks;
    for (const TrainedAdapter& part : parts) {
      blocks.push_back({.tensor = part.b, .row = outputs, .transposed = true});
      outputs += part.b->dims[1];
    }
    a = TransposedTensor(a);
    b = BlockMatrix(b->dtype, {outputs, rank}, std::move(blocks));
  }
  const bool is_embedding = first.info.kind == "embedding";
  for (const auto& [side, tensor] : {std::pair("A", a), std::pair("B", b)}) {
    tensors.push_back({Text("base_model.model.", module, ".lora_", is_embedding ? "embedding_" : "",
                            side, is_embedding ? "" : ".weight"),
                       tensor});
  }
}

// PEFT wraps a CAUSAL_LM in a class that passes it tokens alone. Without a task it passes on
// whatever the model takes, as one must that also reads an encoder's results, pictures or speech.
bool IsCausalLanguageModel(const ExportJob& job) {
  const Settings& loss = job.set.manifest.value().loss;
  const auto is_of_other_model = [](const PortInfo& input) {
    const auto has = [&input](const char* word) { return absl::StrContains(input.name, word); };
    return input.role == Role::kInput &&
           (input.name.starts_with("decoder_") || has("encoder") || has("cross") ||
            (IsFloat(input.type.dtype) && !has("past") && !has("cache") && !has("mask") &&
             input.name != "inputs_embeds"));
  };
  return loss.contains("type") && loss.at("type") == Setting("causal-lm") &&
         std::ranges::none_of(EvalInputs(job), is_of_other_model);
}

}  // namespace

absl::StatusOr<std::vector<OutputFile>> PeftFiles(const ExportJob& job) {
  ASSIGN_OR_RETURN(const std::vector<std::string> changed, ChangedWeights(job));
  if (!changed.empty()) {
    return Refusal("`--format peft` holds only adapters, but ", QuoteAll(changed, 3),
                   " changed too. ",
                   job.set.manifest.value().head.empty() ? "Give `--format onnx-adapter`, or export"
                                                         : "Export",
                   " the whole model.");
  }
  ASSIGN_OR_RETURN(std::vector<TrainedAdapter> adapters, TrainedAdapters(job));
  RETURN_IF_ERROR(CompleteEncoderNames(job, adapters));
  ASSIGN_OR_RETURN(const Modules modules, ByModule(adapters));
  const double alpha = LoraSetting(job, "alpha");
  Json config = {
      {"peft_type", "LORA"},
      {"task_type", IsCausalLanguageModel(job) ? Json("CAUSAL_LM") : Json()},
      {"inference_mode", true},
      {"r", std::llround(LoraSetting(job, "rank"))},
      {"lora_alpha", alpha == std::floor(alpha) ? Json(std::llround(alpha)) : Json(alpha)},
      {"lora_dropout", 0.0},
      {"bias", "none"},
      {"fan_in_fan_out", false},
      {"target_modules", Json::array()}};
  Checkpoint checkpoint;
  for (const auto& [module, parts] : modules) {
    config["target_modules"].push_back(module);
    if (parts.front().info.fan_in_fan_out) config["fan_in_fan_out"] = true;
    AddTensors(module, parts, checkpoint.tensors);
  }
  std::vector<OutputFile> files = {{"adapter_model.safetensors"}, {"adapter_config.json"}};
  ASSIGN_OR_RETURN(files[0].content, WriteSafetensors(checkpoint));
  files[1].content.Append(config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
  return files;
}

}  // namespace onnxgrad
