// All that the trainer needs of a runtime: to open a model, to allocate, and to run. onnxruntime's
// C API fills this in for apps, and its Python package for onnxgrad.api.

#ifndef ONNXGRAD_TRAIN_BACKEND_H_
#define ONNXGRAD_TRAIN_BACKEND_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "onnxgrad/roles.h"
#include "train/buffer.h"

namespace onnxgrad::train {

// The app's inputs of one run, and the place for its outputs. Both are values of the runtime, so
// each backend derives a class of its own.
struct Batch {
  virtual ~Batch() = default;

  std::vector<Type> types;  // Of the inputs, in order. One that is no tensor has no element type.
  std::vector<Buffer> features;  // For the model's inputs of that role, which follow the app's.
};

// Runs a model. The batch is null if the model has no port that is the app's.
using Runner = std::function<absl::Status(Batch*)>;

class Model {
 public:
  virtual ~Model() = default;

  virtual const Signature& signature() const = 0;                           // With the roles.
  virtual absl::StatusOr<std::string> Metadata(const char* key) const = 0;  // "" if it has none.

  // The ports that `buffers` does not name are the app's. A name that is no port overrides an
  // initializer. The model must outlive the result.
  virtual absl::StatusOr<Runner> Bind(const Buffers& buffers) const = 0;

  // All outputs from all inputs, in main memory.
  virtual absl::StatusOr<std::vector<Buffer>> Compute(const std::vector<Buffer>& inputs) const = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // `kind` is a key of Manifest::models.
  virtual absl::StatusOr<std::unique_ptr<Model>> Open(const std::string& kind) = 0;

  // Whether the features model, and those that take its results, stand in for the usual ones.
  virtual bool UsesFeatures() const = 0;

  // One of the batch's inputs, in main memory. It must be a tensor of numbers.
  virtual absl::StatusOr<Buffer> InputOf(const Batch& batch, size_t index) const = 0;

  // A small model that another holds in its metadata.
  virtual absl::StatusOr<std::unique_ptr<Model>> OpenEmbedded(const std::string& content,
                                                              const Signature& signature) = 0;

  // Zeros, where the state lives.
  virtual absl::StatusOr<Buffer> Allocate(DType dtype, const Ints& dims) {
    return Zeros(dtype, dims);
  }
};

// The model that `holder` has in its metadata under `key`, or null if it has none.
absl::StatusOr<std::unique_ptr<Model>> OpenModelWithin(Backend& backend, const Model& holder,
                                                       const char* key, const Signature& signature);

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_BACKEND_H_
