// What an export did to the parameters of the original network, as far as the file tells.

#ifndef ONNXGRAD_PARAMETERS_PROVENANCE_H_
#define ONNXGRAD_PARAMETERS_PROVENANCE_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "onnx_io/import.h"
#include "onnxgrad/artifacts.h"
#include "parameters/repairs/repairs.h"

namespace onnxgrad {

// Where one initializer comes from.
struct Provenance {
  enum class Kind : uint8_t {
    kCopy,           // The numbers of one parameter, perhaps transposed, reshaped or quantized.
    kRearranged,     // Parts of parameters, as with the gates of an LSTM.
    kComputed,       // A function of parameters.
    kWithBatchNorm,  // A layer's weight or bias with a BatchNorm folded in.
    kUnknown,        // It has a number for a name, and may be a parameter or not.
  };

  Kind kind = Kind::kCopy;
  // The names by which patterns find it, besides its own. For a copy, the first is the original.
  std::vector<std::string> names;
  bool transposed = false;
  std::optional<bool> is_parameter;  // Only if the exporter says so.
  // Other names in the file that mean this tensor too, since a repair has moved their readers here.
  std::vector<std::string> stored_names;
  Value split_from;  // For a tensor that a repair has added, the initializer that it stems from.
  // The modules that read it, if the exporter says so.
  std::set<std::string> linear_layers;
  std::set<std::string> embeddings;
  Value adapted;  // For an adapter, its weight.
};

// A layer of the original network, where the name of its weight in the file does not tell it.
struct SourceModule {
  std::string name;
  bool is_embedding = false;
  int64_t first_output = 0;  // Its range of a packed weight's outputs; empty for all of them.
  int64_t end_output = 0;
  bool is_assumed = false;  // Good enough for patterns, but not for a PEFT folder.
};

// A parameter that no initializer holds.
struct Absence {
  std::string explanation;
  bool was_used = false;         // The module did compute with it.
  bool is_stood_in_for = false;  // Another tensor trains all that it could have changed.
};

struct ExportRecord {
  const Provenance& Of(Value weight) const;

  // "" unless the export renamed the weight.
  std::string OriginalName(Value weight) const;

  // The original name if there is one, and else its own.
  std::string PreferredName(Value weight) const;

  // For messages: "'val_25' (fc.weight)".
  std::string Label(Value weight) const;

  bool IsCalled(Value weight, const std::string& name) const;
  bool Matches(Value weight, const std::string& glob) const;

  // Sentences on what became of a parameter that `pattern` matches but the file lacks; else "".
  std::string ExplainAbsence(const std::string& pattern) const;

  // Sentences that name the export flags which help. An exporter's reader sets its own.
  std::string how_to_keep_batch_norm =
      "Export with training=torch.onnx.TrainingMode.TRAINING and do_constant_folding=False.";
  std::string how_not_to_fold =
      "Export with optimize=False (dynamo) or do_constant_folding=False (TorchScript).";

  // Each initializer with a real name is a parameter or a buffer.
  bool names_only_module_tensors = false;
  bool has_unbiased_running_variance = false;  // As in PyTorch, unlike in ONNX.
  bool names_sources = false;        // The file says what each folded weight was made from.
  bool drops_without_trace = false;  // A parameter may be gone although `absent` lacks it.
  absl::node_hash_map<const ValueDef*, Provenance> weights;
  std::map<std::string, Absence> absent;
  Repairs repairs;
  absl::node_hash_map<const ValueDef*, std::vector<SourceModule>> modules;  // By their weights.
};

// `folder` holds the model's file, if it has one.
ExportRecord ReadExportRecord(const ImportedModel& model, const onnx::ModelProto& proto,
                              const std::filesystem::path& folder, Repairs repairs);

// Fills in the original names of the report's weights.
void AddOriginalNames(const ImportedModel& model, const ExportRecord& record, Report& report);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_PROVENANCE_H_
