#include "train/backend.h"

#include "absl/strings/escaping.h"
#include "base/status.h"

namespace onnxgrad::train {

absl::StatusOr<std::unique_ptr<Model>> OpenModelWithin(Backend& backend, const Model& holder,
                                                       const char* key,
                                                       const Signature& signature) {
  ASSIGN_OR_RETURN(const std::string encoded, holder.Metadata(key));
  if (encoded.empty()) return nullptr;
  std::string content;
  if (!absl::Base64Unescape(encoded, &content))
    return BadFile("the model's metadata '", key, "' is damaged. Copy the set again.");
  return backend.OpenEmbedded(content, signature);
}

}  // namespace onnxgrad::train
