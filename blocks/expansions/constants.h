// Constants made from the lists that attributes hold.

#ifndef ONNXGRAD_BLOCKS_EXPANSIONS_CONSTANTS_H_
#define ONNXGRAD_BLOCKS_EXPANSIONS_CONSTANTS_H_

#include <string>
#include <vector>

#include "base/tensor.h"
#include "onnxgrad/builder.h"

namespace onnxgrad {

TensorPtr StringTensor(const std::vector<std::string>& elements, Ints dims);

// Each gives a tensor of rank 1.
Value ConstantList(Builder builder, const Ints& list);
Value ConstantList(Builder builder, const std::vector<float>& list);
Value ConstantList(Builder builder, const std::vector<std::string>& list);

}  // namespace onnxgrad

#endif  // ONNXGRAD_BLOCKS_EXPANSIONS_CONSTANTS_H_
