// Checks of the options that need no model.

#ifndef ONNXGRAD_ARTIFACTS_CHECK_OPTIONS_H_
#define ONNXGRAD_ARTIFACTS_CHECK_OPTIONS_H_

#include "absl/status/status.h"
#include "onnxgrad/options.h"

namespace onnxgrad {

absl::Status CheckOptions(const Options& options);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_CHECK_OPTIONS_H_
