// The order of the main graph's nodes that frees activations early.
//
// onnxruntime does not run nodes in the file's order. It starts at the last leaf (a node that no
// other reads), runs what that needs, taking later inputs first, and goes on with the leaf before
// it. So the leaves stand last in the file, the one that is ready first at the very end.

#ifndef ONNXGRAD_IR_SCHEDULE_H_
#define ONNXGRAD_IR_SCHEDULE_H_

#include <vector>

#include "ir/graph.h"

namespace onnxgrad {

struct Schedule {
  std::vector<const Node*> inner;   // In the file's order.
  std::vector<const Node*> leaves;  // In the file's order, after `inner`.
};

Schedule ScheduleForFile(const Values& roots);

// The order in which onnxruntime then runs the nodes.
std::vector<const Node*> ExecutionOrder(const Values& roots);

}  // namespace onnxgrad

#endif  // ONNXGRAD_IR_SCHEDULE_H_
