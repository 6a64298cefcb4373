// Writes into the original the SAME padding that the artifacts trained with, where kernels disagree
// on it. See targets/runtimes/explicit_padding.h.

#ifndef ONNXGRAD_EXPORT_SAME_PADDING_H_
#define ONNXGRAD_EXPORT_SAME_PADDING_H_

#include "export/editor.h"

namespace onnxgrad {

absl::Status SettleSamePadding(Editor& editor, const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_SAME_PADDING_H_
