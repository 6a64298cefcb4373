// The bindings of onnxgrad/blocks.h.

#ifndef ONNXGRAD_PYTHON_BINDINGS_BLOCKS_H_
#define ONNXGRAD_PYTHON_BINDINGS_BLOCKS_H_

#include "bindings.h"
#include "onnxgrad/blocks.h"

namespace onnxgrad::python {

void BindBlocks(py::module_& module);

// Calls a loss written in Python, and throws what it raises. Needs the GIL.
Value CallLoss(py::handle loss, Forward& model);

// The same for the two methods of an onnxgrad.UpdateRule.
OptimizerState CallInitialState(py::handle rule, Value parameter);
Value CallUpdate(py::handle rule, TensorUpdate& tensor);

}  // namespace onnxgrad::python

#endif  // ONNXGRAD_PYTHON_BINDINGS_BLOCKS_H_
