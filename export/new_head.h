// Puts a trained new head into the original graph.

#ifndef ONNXGRAD_EXPORT_NEW_HEAD_H_
#define ONNXGRAD_EXPORT_NEW_HEAD_H_

#include "export/editor.h"

namespace onnxgrad {

// The tensors of the original that the head reads: its features, and perhaps a mask.
absl::StatusOr<Ports> HeadInputs(const ExportJob& job, const ImportedModel& original);

// For a graph that is cut at those. Makes the head's scores its only output, and returns that.
absl::StatusOr<Port> AppendHead(const ExportJob& job, const Ports& inputs, Editor& editor);

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_NEW_HEAD_H_
