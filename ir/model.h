// A model: the inputs and outputs that give names and roles to values of an arena.

#ifndef ONNXGRAD_IR_MODEL_H_
#define ONNXGRAD_IR_MODEL_H_

#include <string>
#include <vector>

#include "ir/graph.h"
#include "onnxgrad/roles.h"

namespace onnxgrad {

// An input or output of a model.
struct Port {
  std::string name;
  Value value;
  Type type;  // As declared, which may name dims in the user's way.
  Role role = Role::kUnknown;
  std::string of;     // As in PortInfo.
  std::string state;  // As in PortInfo.
};
using Ports = std::vector<Port>;

Port MakePort(std::string name, Value value, Role role, std::string of = "");
Values ValuesOf(const Ports& ports);
std::vector<PortInfo> InfoOf(const Ports& ports);
// The reverse, for what each port means.
void SetRoles(const std::vector<PortInfo>& infos, Ports& ports);

struct Model {
  std::string name;
  Ports inputs;  // A weight that is listed here is no initializer.
  Ports outputs;
  Ports kept;  // Computed although they are no outputs, under their name if they have one.

  Values roots() const;
  void SetRoots(const Values& roots);
};

// The roots, and all values of the main graph that they depend on.
ValueSet NeededValues(const Values& roots);

// The weights and constants that the model holds as initializers.
Values Initializers(const Model& model);

}  // namespace onnxgrad

#endif  // ONNXGRAD_IR_MODEL_H_
