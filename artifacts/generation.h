// What the passes of pipeline.cc hand on to each other. Each fills in its part.

#ifndef ONNXGRAD_ARTIFACTS_GENERATION_H_
#define ONNXGRAD_ARTIFACTS_GENERATION_H_

#include <optional>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "onnxgrad/manifest.h"
#include "parameters/selection.h"
#include "passes/memory/recompute_plan.h"
#include "targets/layout.h"

namespace onnxgrad {

// A model whose frozen part is worth caching, cut in two. docs/artifacts.md describes the halves.
struct Halves {
  Model features;
  std::string layout;  // The metadata for kFeatureLayoutKey.

  // As in Generation, but with the features as further inputs.
  Model forward;
  Values roots;
  TrainingGraphs graphs;
};

struct Generation {
  const Options& options;
  std::filesystem::path model_path;  // Empty if the model came as bytes.
  Rebuilt rebuilt = Rebuilt::kNothing;
  Leniency leniency;
  std::vector<ModelFile::Ptr> files;  // All that are read, the model first.
  ModelFile::Ptr original;            // A copy that no pass edits. An adopted set may lack it.
  std::vector<ModelFile::Ptr> other_files;  // Of Options::other_files, unedited too.
  std::optional<Optimizer> optimizer;
  GradientRegistry custom_rules;
  std::optional<Rules> rules;  // The built-in ones and those.

  Arena arena;
  ImportedModel model;
  ExportRecord record;
  std::vector<Selection::Glob> adapters;
  Model forward;  // The model with its loss.
  Values roots;   // The outputs of `forward`, as the training model computes them.
  TrainingGraphs graphs;
  std::optional<Halves> halves;
  ArtifactModels models;
  size_t first_laid_out_id = 0;  // Of the nodes from here on, only those of `models` stay.
  bool packs_tokens = false;
  std::string weigher;  // The metadata for kWeigherKey, if the loss has one.

  std::optional<Checkpoint> adopted;  // In place of a fresh one.
  Manifest manifest;
  Report report;
};

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_GENERATION_H_
