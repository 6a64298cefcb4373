// Remembers what the tuned model's bytes are computed from, so that an export plan can tell a
// trainer how to compute them.

#ifndef ONNXGRAD_EXPORT_FORMULAS_H_
#define ONNXGRAD_EXPORT_FORMULAS_H_

#include <map>
#include <string>
#include <vector>

#include "base/matrix.h"

namespace onnxgrad {

struct Formula {
  std::string operation;  // As the plan calls a function of base/matrix.h.
  TensorPtr result;
  std::vector<MatrixBlock> operands;
};

class Formulas {
 public:
  // Returns the formula's result.
  TensorPtr Record(Formula formula) {
    TensorPtr result = formula.result;
    if (result->data.size() > 0) formulas_.emplace(result->data.generator(), std::move(formula));
    return result;
  }

  const Formula* Find(const Bytes& bytes) const {
    const auto found = formulas_.find(bytes.generator());
    return found == formulas_.end() ? nullptr : &found->second;
  }

 private:
  std::map<const void*, Formula> formulas_;
};

}  // namespace onnxgrad

#endif  // ONNXGRAD_EXPORT_FORMULAS_H_
