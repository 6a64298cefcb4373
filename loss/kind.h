// The interface of the built-in losses. Each is one file in loss/kinds/.

#ifndef ONNXGRAD_LOSS_KIND_H_
#define ONNXGRAD_LOSS_KIND_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ir/model.h"
#include "loss/probabilities.h"
#include "onnx_io/import.h"
#include "onnxgrad/blocks.h"
#include "onnxgrad/manifest.h"

namespace onnxgrad {

// Gives the shape of a tensor before dims are pinned.
using UnpinnedShape = std::function<std::optional<Shape>(const std::string& name)>;

// What a built-in loss reads, and where it leaves what it decides.
struct LossContext {
  const Options& options;
  const Ports& given;  // The prediction, and perhaps a tensor of the model as the target.
  const UnpinnedShape& unpinned_shape;
  const ImportedModel& model;
  Ports& inputs;       // Of the artifacts.
  Ports& outputs;      // Of the artifacts, after the loss.
  Settings& settings;  // For the manifest.
  std::vector<std::string>& warnings;

  Value prediction() const { return given[0].value; }

  // The reduction that the options ask for.
  Reduction ChooseReduction() const;

  // The tensor to compare with: the second --loss-input, or else a new input of that name.
  // `type_for` turns the prediction's type into the target's, and is the identity if empty.
  absl::StatusOr<Value> Target(const std::string& name,
                               const std::function<Type(const Type&)>& type_for = nullptr) const;

  // The axis of the prediction that holds the classes. A loss over sequences has them last.
  absl::StatusOr<int64_t> ChooseClassAxis(bool over_sequences) const;

  // The prediction for a loss that applies this activation itself. If the model has applied one
  // already, these are the scores before it.
  Value RawScores(Activation own) const;

  // Applies a loss over labels, with the options that all such losses take.
  absl::StatusOr<Value> ApplyToLabels(Value (*loss)(Value, Value, const CrossEntropyOptions&),
                                      bool over_sequences) const;
};

struct LossKind {
  LossType type;
  const char* name;                   // As --loss spells it.
  std::vector<std::string> keywords;  // Of the options that it takes; see ForEachOption.
  absl::StatusOr<Value> (*build)(const LossContext& context);
};

// The build lists the files of loss/kinds/ here.
std::vector<LossKind> AllLossKinds();

}  // namespace onnxgrad

#endif  // ONNXGRAD_LOSS_KIND_H_
