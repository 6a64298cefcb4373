// Lets a runtime write each new value of an update into the memory of the old one.

#ifndef ONNXGRAD_OPTIM_IN_PLACE_H_
#define ONNXGRAD_OPTIM_IN_PLACE_H_

#include "ir/graph.h"

namespace onnxgrad {

// `before` and `after` are pairs, and the nodes from `first_id` on compute the second from the
// first. True if, in any order of execution, no old value is read once its successor has been
// written.
bool IsSafeInPlace(const Values& before, const Values& after, size_t first_id);

// `after`, held back until all of it is computed, which makes any update safe in place. `signal`
// is any number that the runtime cannot know in advance.
Values AfterAllReads(const Values& after, Value signal);

}  // namespace onnxgrad

#endif  // ONNXGRAD_OPTIM_IN_PLACE_H_
