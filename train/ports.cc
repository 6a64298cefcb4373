#include "train/ports.h"

#include <algorithm>
#include <map>

#include "base/dtype.h"
#include "base/status.h"
#include "train/buffer.h"

namespace onnxgrad::train {
namespace {

struct NamedSize {
  const PortInfo* port;
  size_t axis;
  Dim size;
};

// onnxruntime does not compare dims of one name, and would broadcast one target over a batch. But
// exporters also give one name to a height and a width, or to the lengths of two texts.
bool MayGoTogether(const NamedSize& earlier, const NamedSize& later) {
  if (Same(earlier.size, later.size)) return true;
  if (later.port->role == Role::kLossInput) return false;
  return earlier.port == later.port ||
         (earlier.axis > 0 && later.axis > 0 && !earlier.size.Is(1) && !later.size.Is(1));
}

}  // namespace

bool IsStored(Role role) {
  return role == Role::kParameter || role == Role::kStatistic || role == Role::kFrozen;
}

bool BelongsToApp(Role role) {
  using enum Role;
  return role == kInput || role == kLossInput || role == kLoss || role == kOutput ||
         role == kInputGradient || role == kUnknown;
}

std::vector<PortInfo> AppPorts(const std::vector<PortInfo>& ports) {
  std::vector<PortInfo> chosen;
  std::ranges::copy_if(ports, std::back_inserter(chosen), BelongsToApp, &PortInfo::role);
  return chosen;
}

absl::Status CheckInputs(const Signature& model, const std::vector<Type>& given) {
  const std::vector<PortInfo> ports = AppPorts(model.inputs);
  if (given.size() != ports.size()) {
    std::vector<std::string> names;
    for (const PortInfo& port : ports) names.push_back(port.name);
    return BadOption("the model takes ", Count(ports.size(), "input"), ", but got ", given.size(),
                     ". Pass ", QuoteAll(names, names.size()), ", in this order.");
  }
  std::map<std::string, std::vector<NamedSize>> sizes;  // By the dim's name.
  for (size_t i = 0; i < ports.size(); ++i) {
    const PortInfo& port = ports[i];
    if (!IsTensor(port.type) || !IsTyped(port.type)) continue;
    if (!IsTyped(given[i]) || !Fits(given[i], port.type)) {
      return BadOption("the input ", Quote(port.name), " must be ", port.type, ", but is ",
                       IsTyped(given[i]) ? ToString(given[i]) : "no tensor", ".");
    }
    for (size_t axis = 0; port.type.shape && axis < port.type.shape->size(); ++axis) {
      const Dim& dim = (*port.type.shape)[axis];
      if (dim.is_unknown() || dim.constant()) continue;
      const NamedSize size{&port, axis, given[i].shape.value_or(Shape())[axis]};
      std::vector<NamedSize>& earlier = sizes[dim.ToString()];
      const auto agrees = [&size](const NamedSize& other) { return MayGoTogether(other, size); };
      if (!earlier.empty() && std::ranges::none_of(earlier, agrees)) {
        return BadOption("the input ", Quote(port.name), " must be ", port.type, ", but is ",
                         given[i], ", while ", Quote(earlier[0].port->name), " has ", dim, " = ",
                         earlier[0].size, ".");
      }
      earlier.push_back(size);
    }
  }
  return absl::OkStatus();
}

}  // namespace onnxgrad::train
