#include "ir/model.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"

namespace onnxgrad {

Port MakePort(std::string name, Value value, Role role, std::string of) {
  return {std::move(name), value, value.type(), role, std::move(of)};
}

std::vector<PortInfo> InfoOf(const Ports& ports) {
  std::vector<PortInfo> infos;
  for (const Port& port : ports)
    infos.push_back({port.name, port.type, port.role, port.of, port.state});
  return infos;
}

Values ValuesOf(const Ports& ports) {
  Values values;
  for (const Port& port : ports) values.push_back(port.value);
  return values;
}

Values Model::roots() const {
  Values roots = ValuesOf(outputs);
  std::ranges::copy(ValuesOf(kept), std::back_inserter(roots));
  return roots;
}

void Model::SetRoots(const Values& roots) {
  auto next = roots.begin();
  for (Port& port : outputs) port.value = *next++;
  for (Port& port : kept) port.value = *next++;
}

void SetRoles(const std::vector<PortInfo>& infos, Ports& ports) {
  for (size_t i = 0; i < ports.size(); ++i) {
    ports[i].role = infos[i].role;
    ports[i].of = infos[i].of;
    ports[i].state = infos[i].state;
  }
}

ValueSet NeededValues(const Values& roots) {
  ValueSet needed = SetOf(roots);
  for (const Node* node : TopologicalOrder(roots, nullptr))
    needed.merge(SetOf(Dependencies(*node)));
  return needed;
}

Values Initializers(const Model& model) {
  ValueSet seen;
  for (const Port& port : model.inputs) seen.insert(port.value.def());
  Values initializers;
  const auto collect = [&](const Values& values) {
    for (const Value value : values) {
      if (value.def()->tensor != nullptr && seen.insert(value.def()).second) {
        initializers.push_back(value);
      }
    }
  };
  const Values roots = model.roots();
  for (const Node* node : TopologicalOrder(roots, nullptr)) collect(Dependencies(*node));
  collect(roots);
  return initializers;
}

}  // namespace onnxgrad
