// Carries MatMulNBits through the artifacts, which spell it out, to the exported model.

#ifndef ONNXGRAD_TARGETS_PACKED_PRODUCTS_H_
#define ONNXGRAD_TARGETS_PACKED_PRODUCTS_H_

#include <string>

#include "ir/graph.h"

namespace onnxgrad {

// The key of the models' metadata under which the description is stored.
inline constexpr char kPackedProductsKey[] = "onnxgrad.packed_products";

// The attributes and the weights' names of each MatMulNBits, as JSON; "" if there is none.
std::string DescribePackedProducts(const Values& roots);

// Turns each product with a matrix that is unpacked from described weights back into that node.
Values RestorePackedProducts(Arena& arena, const Values& roots, const std::string& description);

}  // namespace onnxgrad

#endif  // ONNXGRAD_TARGETS_PACKED_PRODUCTS_H_
