// Computes the results of a model's frozen part once for each example. docs/artifacts.md describes
// the features model. A cache serves one such model, so it never meets other frozen weights.

#ifndef ONNXGRAD_TRAIN_FEATURES_H_
#define ONNXGRAD_TRAIN_FEATURES_H_

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "onnxgrad/manifest.h"
#include "train/backend.h"
#include "train/record_store.h"

namespace onnxgrad::train {

// Whether the models that take features may stand in for the usual ones: the set has both kinds,
// and none of them is missing, of another set, or of another size than when it was generated.
bool MayUseFeatures(const Manifest& manifest,
                    const std::function<absl::StatusOr<Bytes>(const std::string&)>& read);

class FeatureCache {
 public:
  static absl::StatusOr<std::unique_ptr<FeatureCache>> Open(Backend& backend);

  // Forgets all features. With two zeros, none is kept beyond its step.
  void SetLimits(RecordStore::Limits limits) { store_ = RecordStore(limits); }

  // How many examples the features model has run on. Where they cannot be told apart, batches.
  int64_t computed() const { return computed_; }

  // Fills in the features of a batch that holds the app's inputs of `reader`, a model of that
  // `kind`.
  absl::Status Supply(const std::string& kind, const Signature& reader, Batch& batch);

 private:
  // How an input or a feature is laid out.
  struct Axes {
    bool has_examples = false;   // Along axis 0. Otherwise all examples share the tensor.
    bool has_positions = false;  // Along axis 1, of which the mask tells the real ones.
  };

  struct Extent {
    int64_t examples = 1;
    int64_t positions = 0;
  };

  explicit FeatureCache(Backend& backend) : backend_(backend) {}

  // Nothing if the tensors are empty, or disagree.
  static std::optional<Extent> ExtentOf(const std::vector<Buffer>& tensors,
                                        const std::vector<Axes>& axes);

  // One example's part of each tensor, up to `length`, with its dims.
  static std::string RecordOf(const std::vector<Buffer>& tensors, const std::vector<Axes>& axes,
                              int64_t example, int64_t length);

  // The reverse, for a batch. Padding repeats the last real position, which is as finite as any.
  static absl::StatusOr<std::vector<Buffer>> Join(const std::vector<const std::string*>& records,
                                                  const std::vector<PortInfo>& ports,
                                                  const std::vector<Axes>& axes, int64_t positions);

  // How many positions of each example need their features. `labels` may be null.
  absl::StatusOr<Buffer> LengthsOf(const Buffer& mask, const Buffer* labels, bool may_unpad) const;

  absl::StatusOr<std::vector<Buffer>> FeaturesOf(const std::vector<Buffer>& inputs);

  Backend& backend_;
  std::unique_ptr<Model> model_;
  std::vector<Axes> input_axes_;
  std::vector<Axes> feature_axes_;
  std::optional<size_t> mask_;  // Among the inputs, the last of which is then kLengthsInput.
  std::set<std::string> unpadded_for_;  // The kinds of models that read no features of the padding,
  std::string labels_;                  // provided that this input of theirs
  int64_t ignored_label_ = 0;           // holds this number there.
  RecordStore store_;
  int64_t computed_ = 0;
};

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_FEATURES_H_
