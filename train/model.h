// One model of a set, whose state goes in and comes out through buffers. The rest is the app's.

#ifndef ONNXGRAD_TRAIN_MODEL_H_
#define ONNXGRAD_TRAIN_MODEL_H_

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "train/runtime.h"
#include "train/set_files.h"

namespace onnxgrad::train {

using Inputs = std::span<const OrtValue* const>;
using Outputs = std::vector<Owned<OrtValue>>;

// Whether the checkpoint supplies such an input.
bool IsStored(Role role);

// The ports that the app feeds or gets, in order.
std::vector<const PortInfo*> AppPorts(const std::vector<PortInfo>& ports);

class Model {
 public:
  // Refuses a model that is not as the manifest describes it. `files` must outlive the result.
  static absl::StatusOr<Model> Open(const Runtime& runtime, const OrtSessionOptions* options,
                                    const SetFiles& files, const std::string& kind);

  const Manifest::ModelInfo& info() const { return *info_; }
  const std::string& origin() const { return origin_; }

  // Gives each port that is not the app's the buffer that `find` returns for it, from now on.
  absl::Status Bind(const std::function<absl::StatusOr<Buffer>(const PortInfo&)>& find);

  absl::Status CheckInputs(Inputs inputs) const;

  // Returns the app's outputs. The inputs must have passed CheckInputs.
  absl::StatusOr<Outputs> Run(const OrtRunOptions* options, Inputs inputs) const;

 private:
  // The inputs or the outputs. The app's have no value.
  struct Side {
    std::vector<const char*> names;
    std::vector<OrtValue*> values;
  };

  Model(Runtime runtime, const Manifest::ModelInfo& info, Owned<OrtSession> session)
      : runtime_(std::move(runtime)), info_(&info), session_(std::move(session)) {}

  absl::StatusOr<std::string> Metadata(const char* key) const;
  absl::StatusOr<std::vector<PortInfo>> DeclaredPorts(bool inputs) const;
  absl::Status CheckAgainstManifest(const Manifest& manifest) const;

  Runtime runtime_;
  const Manifest::ModelInfo* info_;
  Owned<OrtSession> session_;
  std::string origin_;
  Side inputs_;
  Side outputs_;
  std::vector<std::pair<Buffer, Owned<OrtValue>>> bound_;
};

}  // namespace onnxgrad::train

#endif  // ONNXGRAD_TRAIN_MODEL_H_
