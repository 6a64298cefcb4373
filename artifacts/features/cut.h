// Finds where to cut a model, so that a trainer can keep the results of its frozen part.

#ifndef ONNXGRAD_ARTIFACTS_FEATURES_CUT_H_
#define ONNXGRAD_ARTIFACTS_FEATURES_CUT_H_

#include <functional>
#include <optional>

#include "ir/graph.h"

namespace onnxgrad {

struct Cut {
  Values features;
  double gain = 0;  // An estimate for one example, in multiply-adds.
};

// The frozen part is what follows from `inputs` and from weights that are not `changing`, and is
// the same in every run and mode. Of its places where only tensors that `may_keep` allows are
// alive, this takes the one that is best by the work that it saves and the bytes that it needs.
// Nothing if none pays. `batch` is the dim that counts the examples.
std::optional<Cut> FindCut(const Values& roots, const Values& inputs, const Values& changing,
                           const Dim& batch, const std::function<bool(Value)>& may_keep);

}  // namespace onnxgrad

#endif  // ONNXGRAD_ARTIFACTS_FEATURES_CUT_H_
