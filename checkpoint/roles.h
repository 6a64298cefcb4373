// The roles of a model's ports, as its metadata records them.

#ifndef ONNXGRAD_CHECKPOINT_ROLES_H_
#define ONNXGRAD_CHECKPOINT_ROLES_H_

#include <string>

#include "onnxgrad/roles.h"

namespace onnxgrad {

// The reverse of ToString.
Role RoleNamed(const std::string& name);

// The text for kRolesKey. It leaves out ports whose role is unknown.
std::string FormatRoles(const Signature& signature);

// Fills in the ports that such a text lists, and leaves the others as they are.
absl::Status ReadRoles(const std::string& recorded, Signature& signature);

}  // namespace onnxgrad

#endif  // ONNXGRAD_CHECKPOINT_ROLES_H_
