// Finds the weights of the model that trains in one of the files that it consists of. Exporters
// number the weights of each file apart, so they are known by their elements.

#ifndef ONNXGRAD_PARAMETERS_SEVERAL_FILES_COUNTERPARTS_H_
#define ONNXGRAD_PARAMETERS_SEVERAL_FILES_COUNTERPARTS_H_

#include <map>
#include <set>
#include <string>

#include "onnx_io/model_file.h"

namespace onnxgrad {

// For each weight of `file` that stands for one of `tuned`, the name of that one in `whole`. Both
// files have had their repairs. Refuses a file that would keep an untuned weight.
absl::StatusOr<std::map<std::string, std::string>> FindCounterparts(
    ModelFile& whole, const std::set<std::string>& tuned, ModelFile& file);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_SEVERAL_FILES_COUNTERPARTS_H_
