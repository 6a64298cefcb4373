// The spellings of the options' choices. Losses and optimizers name themselves, in their own files.

#include "onnxgrad/artifacts.h"

namespace onnxgrad {

const std::map<std::string, Target>& TargetNames() {
  static const auto& names =
      *new std::map<std::string, Target>{{"ort", Target::kOrt}, {"standard", Target::kStandard}};
  return names;
}

const std::map<std::string, Reduction>& ReductionNames() {
  static const auto& names =
      *new std::map<std::string, Reduction>{{"mean", Reduction::kMean}, {"sum", Reduction::kSum}};
  return names;
}

const std::map<std::string, AdamWMode>& AdamWModeNames() {
  static const auto& names = *new std::map<std::string, AdamWMode>{
      {"onnxblock", AdamWMode::kOnnxblock}, {"torch", AdamWMode::kTorch}};
  return names;
}

const std::map<std::string, Pool>& PoolNames() {
  static const auto& names =
      *new std::map<std::string, Pool>{{"mean", Pool::kMean}, {"first", Pool::kFirst}};
  return names;
}

std::string Version() { return ONNXGRAD_VERSION; }

}  // namespace onnxgrad
