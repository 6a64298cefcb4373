// Explains a model's outputs to a user who has to choose one.

#ifndef ONNXGRAD_LOSS_OUTPUT_SUMMARY_H_
#define ONNXGRAD_LOSS_OUTPUT_SUMMARY_H_

#include <string>
#include <vector>

#include "ir/model.h"

namespace onnxgrad {

// Which of the outputs are a key/value cache.
std::vector<bool> FindCache(const Ports& outputs);

// The outputs in groups, what a key/value cache among them is, and the --loss-input to give.
std::string ExplainOutputChoice(const Ports& outputs);

// For a tensor such as a predicted label: the last named floats before it, if any, and the
// --loss-input that names them.
Value LastFloatsBefore(Value tensor);
std::string AdviseOnScoresBefore(Value tensor);

}  // namespace onnxgrad

#endif  // ONNXGRAD_LOSS_OUTPUT_SUMMARY_H_
