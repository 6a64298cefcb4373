#include "blocks/expansions/node_check.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/dim.h"
#include "base/dtype.h"
#include "base/text.h"
#include "ir/graph.h"

namespace onnxgrad {

NodeCheck& NodeCheck::Inputs(size_t required, const std::vector<Input>& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [name, ranks] = inputs[i];
    const Value input = node_.x(i);
    if (!input) {
      That(i >= required, Text("its input ", name, " is missing"));
      continue;
    }
    That(IsTensor(input.type()), Text("its input ", name, " must be a tensor"));
    if (ranks.empty() || failed()) continue;
    That(input.has_rank() && std::ranges::count(ranks, input.rank()) > 0,
         Text("its input ", name, " must have the rank ", absl::StrJoin(ranks, " or "), ", but is ",
              Describe(input)));
  }
  for (size_t i = inputs.size(); i < node_.inputs().size(); ++i) {
    That(!node_.x(i), Text("its input at index ", i, " is not supported"));
  }
  return *this;
}

NodeCheck& NodeCheck::OnlyAttributes(const std::vector<std::string>& names) {
  for (const auto& [name, attribute] : node_.attributes()) {
    That(std::ranges::count(names, name) > 0,
         Text("its attribute ", Quote(name), " is not supported"));
  }
  return *this;
}

NodeCheck& NodeCheck::Unset(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    That(node_.Int(name) == 0, Text("its attribute ", Quote(name), " is supported only as 0"));
  }
  return *this;
}

NodeCheck& NodeCheck::Positive(const std::string& name, int64_t otherwise) {
  constexpr int64_t kLargest = int64_t{1} << 24;
  const int64_t count = node_.Int(name, otherwise);
  return That(
      count > 0 && count <= kLargest,
      Text("its attribute ", Quote(name), " must be from 1 to ", kLargest, ", not ", count));
}

NodeCheck& NodeCheck::OneOf(const std::string& name, const std::vector<std::string>& choices) {
  if (!node_.has(name)) return *this;
  const std::string choice = node_.String(name);
  return That(std::ranges::count(choices, choice) > 0,
              Text("its attribute ", Quote(name), " is ", Quote(choice), ", but only ",
                   QuoteAll(choices), " can be used"));
}

NodeCheck& NodeCheck::HasShape(Value input, const Shape& shape) {
  if (!input) return *this;
  return That(!ShapesDiffer(input.type().shape, shape),
              Text("its input ", Describe(input), " must have the shape ", shape));
}

NodeCheck& NodeCheck::That(bool holds, const std::string& otherwise) {
  if (!holds && !failed()) fault_ = node_.builder().Fail(otherwise);
  return *this;
}

Values NodeCheck::Refusal() const {
  Values outputs(node_.outputs().size(), fault_);
  return outputs;
}

bool MayDivide(int64_t divisor, const Dim& size) {
  return divisor > 0 && size.constant().value_or(0) % divisor == 0;
}

}  // namespace onnxgrad
