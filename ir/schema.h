// ONNX's operator schemas, in a form that is quick to check nodes against.

#ifndef ONNXGRAD_IR_SCHEMA_H_
#define ONNXGRAD_IR_SCHEMA_H_

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "ir/graph.h"

namespace onnx {
class OpSchema;
}

namespace onnxgrad {

inline constexpr int kOldestOpset = 7;
inline constexpr int kOldestOutputOpset = 18;
int NewestOpset();

// The lowest IR version that has this version of a domain.
int FirstIrVersion(const std::string& domain, int opset);

// "" for both spellings of ai.onnx.
std::string CanonicalDomain(const std::string& domain);

// Every operator of ai.onnx, sorted.
std::vector<std::string> StandardOperators();

class Schema {
 public:
  explicit Schema(const onnx::OpSchema& proto);

  const onnx::OpSchema& proto() const { return proto_; }
  bool has_function_body() const;
  bool HasAttribute(const std::string& name) const;
  bool IsDefault(const std::string& name, const Attribute& attribute) const;
  size_t input_count() const { return inputs_.size(); }
  size_t output_count() const { return outputs_.size(); }
  size_t min_outputs() const;
  bool IsOptionalOutput(size_t index) const;

  // Each says what is wrong with the node, if anything.
  std::optional<std::string> CheckArity(const Node& node, size_t output_count) const;
  std::optional<std::string> CheckAttributes(const Node& node) const;
  std::optional<std::string> CheckTypes(const Node& node) const;

 private:
  struct Formal {
    std::string name;
    std::string type_variable;  // Empty if its values need not share one type.
    bool optional = false;
    std::vector<uint64_t> allowed;  // A bit per element type, for each kind of container.
  };

  static std::optional<std::string> CheckValues(
      const Values& values, const std::vector<Formal>& formals,
      std::vector<std::pair<const std::string*, Value>>& bound);

  const onnx::OpSchema& proto_;
  std::vector<Formal> inputs_;
  std::vector<Formal> outputs_;
};

class Schemas {
 public:
  // Null if that version of the domain has no such operator. An `opset` of 0 is the newest.
  const Schema* Find(const std::string& domain, const std::string& op_type, int opset = 0);

  // The schema by which the IR reads the node: the newest for ai.onnx.
  const Schema* Find(const Node& node) {
    return Find(node.domain, node.op_type, node.domain.empty() ? 0 : node.opset);
  }

 private:
  absl::flat_hash_map<std::tuple<std::string, std::string, int>, std::unique_ptr<Schema>> cache_;
};

}  // namespace onnxgrad

#endif  // ONNXGRAD_IR_SCHEMA_H_
