// Explains a model's outputs to a user who has to choose one.

#ifndef ONNXGRAD_LOSS_OUTPUT_SUMMARY_H_
#define ONNXGRAD_LOSS_OUTPUT_SUMMARY_H_

#include <string>

#include "ir/model.h"

namespace onnxgrad {

// The outputs in groups, what a key/value cache among them is, and the --loss-input to give.
std::string ExplainOutputChoice(const Ports& outputs);

// For a tensor such as a predicted label: the --loss-input that names the last floats before it.
std::string AdviseOnScoresBefore(Value tensor);

}  // namespace onnxgrad

#endif  // ONNXGRAD_LOSS_OUTPUT_SUMMARY_H_
