// The readers of each exporter's traces, and what they share. See provenance.h.

#ifndef ONNXGRAD_ARTIFACTS_EXPORTERS_H_
#define ONNXGRAD_ARTIFACTS_EXPORTERS_H_

#include <string>
#include <vector>

#include "artifacts/provenance.h"

namespace onnxgrad {

// From the metadata of the graph, its nodes and its initializers.
void ReadDynamoTraces(const ImportedModel& model, const onnx::GraphProto& graph,
                      const std::vector<const Node*>& nodes, ExportRecord& record);

// From the names of nodes and of their neighbours' weights. Leaves alone what is known already.
void ReadTorchScriptTraces(const std::vector<const Node*>& nodes, ExportRecord& record);

// Whether an exporter made the name up: "val_25", "onnx::MatMul_407" or "407".
bool IsNumberedName(const std::string& name);

// The name of a weight before onnxruntime's quantizers appended to it.
std::string WithoutQuantizationSuffix(const std::string& name);

// "layers.0.fc" and "weight" for "layers.0.fc.weight", and back.
std::string ModuleOf(const std::string& name);
std::string LeafOf(const std::string& name);
std::string JoinName(const std::string& module, const std::string& leaf);

bool IsRecurrent(const Node& node);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_EXPORTERS_H_
