#include "parameters/names.h"

#include "base/text.h"

namespace onnxgrad {

bool IsNumberedName(const std::string& name) {
  // TorchScript's name for a value that it lacks one for is "onnx::<reader>_<number>".
  const size_t number = name.starts_with("onnx::") ? name.rfind('_') + 1
                        : name.starts_with("val_") ? 4
                                                   : 0;
  return number < name.size() && name.find_first_not_of("0123456789", number) == std::string::npos;
}

std::string WithoutQuantizationSuffix(const std::string& name) {
  for (const std::string suffix : {"_quantized", "_DQ_Q4", "_DQ_Q8", "_Q2", "_Q4", "_Q8"}) {
    if (name.ends_with(suffix)) return name.substr(0, name.size() - suffix.size());
  }
  return name;
}

std::string ModuleOf(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

std::string LeafOf(const std::string& name) { return name.substr(name.rfind('.') + 1); }

std::string JoinName(const std::string& module, const std::string& leaf) {
  return module.empty() ? leaf : Text(module, ".", leaf);
}

}  // namespace onnxgrad
