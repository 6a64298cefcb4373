// Finds the initializers that are copies of one parameter. An export makes such copies where it
// folds a transposition or a reshaping of a weight that is also read in another form.

#ifndef ONNXGRAD_PARAMETERS_TIES_H_
#define ONNXGRAD_PARAMETERS_TIES_H_

#include <vector>

#include "parameters/provenance.h"

namespace onnxgrad {

struct TiedWeights {
  Values copies;  // The one that is closest to the parameter comes first.
  // False for equal weights of two modules, which may be tied or may be clones of each other.
  bool is_certain = true;
};

// Judges by a few elements of each tensor. TieTo compares them all.
std::vector<TiedWeights> FindTiedWeights(const ImportedModel& model, const ExportRecord& record);

// The repair that makes `copy` follow `source`. Nothing if their elements differ.
std::optional<WeightRepair> TieTo(Value source, Value copy, const ExportRecord& record);

// What the copy's readers read in its place.
Value TiedValue(Value source, const WeightRepair& tie);

// The copy's elements, given those of the source. Null if the tie does not fit them.
TensorPtr TiedTensor(const TensorPtr& source, const WeightRepair& tie);

}  // namespace onnxgrad

#endif  // ONNXGRAD_PARAMETERS_TIES_H_
