// The interface of what onnxgrad knows about each producer of ONNX files. Each is one file in
// parameters/exporters/.

#ifndef ONNXGRAD_PARAMETERS_EXPORTER_H_
#define ONNXGRAD_PARAMETERS_EXPORTER_H_

#include <vector>

#include "parameters/provenance.h"

namespace onnxgrad {

struct ExportedFile {
  const onnx::ModelProto& proto;
  const ImportedModel& model;
  std::vector<const Node*> nodes;  // All that the outputs depend on.
  std::filesystem::path folder;    // Empty if the model came without one.
};

struct Exporter {
  // Adds what this producer's habits tell to the record. It sees every file, in the order of the
  // exporters' file names, and must leave alone what is not its producer's.
  void (*read)(const ExportedFile& file, ExportRecord& record);
};

// The build lists the files of parameters/exporters/ here.
std::vector<Exporter> AllExporters();

inline bool IsRecurrent(const Node& node) {
  return node.Is("LSTM") || node.Is("GRU") || node.Is("RNN");
}

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_EXPORTER_H_
